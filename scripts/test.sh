#!/bin/bash
# Runs the checks, after installing what they need. See doc/testing.md.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

readonly DEFAULT_STAGES=(lint unit daemon bench install fuzz guest)
readonly OTHER_STAGES=(races soak hugepages service)
readonly TOOLS=build/venv/bin
readonly STEP_LOG=build/step.log
readonly TIDY_LOG=build/tidy.log
CORES=$(nproc)
readonly CORES

passed=0
failures=()
failed=0

# step NAME MINUTES COMMAND... Adds up the tests that it reports, or else counts it as one.
step() {
	local name=$1 minutes=$2 began=$SECONDS status good bad
	shift 2
	echo "==== $name"
	timeout --foreground --signal=INT --kill-after=30 "${minutes}m" "$@" </dev/null 2>&1 |
		tee "$STEP_LOG"
	status=$?
	read -r good bad < <(awk '
		/^ +tests +[0-9]+ +[0-9]+ +[0-9]+ +[0-9]+ / { good += $4; bad += $5 }
		/^[0-9]+ [a-z]+.* in [0-9.]+s/ {
			good = bad = 0
			for (i = 1; i < NF; i++)
				if ($(i + 1) ~ /^passed/) good += $i
				else if ($(i + 1) ~ /^(failed|error)/) bad += $i
		}
		END { print good + 0, bad + 0 }' "$STEP_LOG")

	if ((status == 0)); then
		((passed += good ? good : 1))
	else
		((passed += good, failed += bad ? bad : 1))
		failures+=("$name")
	fi
	echo "==== $name: status $status after $((SECONDS - began)) s"
	return "$status"
}

summarise() {
	for name in "${failures[@]}"; do
		echo "FAILED: $name"
	done
	echo "Took $SECONDS s."
	echo "$passed passed, $failed failed"
	((failed == 0))
}

give_up() {
	summarise
	exit 1
}

output_folder() {
	if [[ $1 == release ]]; then echo build; else echo "build/$1"; fi
}

declare -A build_status

# build FLAVOUR TARGET. Once in a run, for all the stages that need it.
build() {
	if [[ ! -v build_status[$*] ]]; then
		step "build $*" 10 make --no-print-directory -j"$CORES" FLAVOUR="$1" "$2"
		build_status[$*]=$?
	fi
	return "${build_status[$*]}"
}

# run_pytest NAME MINUTES FLAVOUR ARGUMENT...
run_pytest() {
	build "$3" all &&
		VSCSI_BIN=$PWD/$(output_folder "$3")/bin step "$1 ($3)" "$2" "$TOOLS/pytest" -q \
			--numprocesses "$CORES" --maxprocesses 4 --durations 5 "${@:4}"
}

install_tools() {
	step packages 20 scripts/install-packages.sh test || give_up
	cmp -s test/requirements.txt build/venv/requirements.txt && return
	# Debian's own Python, as another one on PATH may lack modules, or not run inside a guest.
	step "Python environment" 5 /usr/bin/python3 -m venv --clear build/venv || give_up
	step "Python tools" 10 "$TOOLS/pip" install --quiet -r test/requirements.txt || give_up
	cp test/requirements.txt build/venv/
}

# It takes minutes, so it gets whatever processor time the later stages leave unused.
start_tidy() {
	timeout 30m chrt --idle 0 make --no-print-directory --keep-going -j"$CORES" tidy \
		</dev/null >"$TIDY_LOG" 2>&1 &
	tidy_pid=$!
	trap 'kill "$tidy_pid"' EXIT
}

finish_tidy() {
	local status
	[[ -v tidy_pid ]] || return
	wait "$tidy_pid"
	status=$?
	trap - EXIT
	step clang-tidy 1 bash -c "cat $TIDY_LOG; exit $status"
}

stage_lint() {
	local c_files shell_files
	mapfile -t c_files < <(find include lib src test -name '*.[ch]')
	mapfile -t shell_files < <(find scripts test -name '*.sh')

	step clang-format 2 clang-format --dry-run --Werror "${c_files[@]}"
	step includes 1 "$TOOLS/python" test/lint/layers.py
	start_tidy
	step "ruff check" 2 "$TOOLS/ruff" check
	step "ruff format" 2 "$TOOLS/ruff" format --check
	step mypy 5 "$TOOLS/mypy"
	step shellcheck 2 shellcheck configure .ci/run "${shell_files[@]}"
}

# run_unit_tests FLAVOUR [NAME]...
run_unit_tests() {
	step "unit tests ($1)" 15 make --no-print-directory --keep-going --output-sync -j"$CORES" \
		FLAVOUR="$1" run-unit-tests ${2:+"TESTS=${*:2}"}
}

stage_unit() {
	run_unit_tests release
	run_unit_tests asan
	# These share their state among reactors, and no daemon test can have a drive.
	run_unit_tests tsan nvme_{io,faults,durability,namespaces} lvol_race
}

stage_daemon() {
	local flavour
	for flavour in release asan tsan; do
		build "$flavour" model-daemon
	done
	run_pytest "daemon tests" 10 release test/daemon
	run_pytest "daemon tests" 10 asan test/daemon
	run_pytest "daemon tests" 10 tsan test/daemon -m threads
}

stage_bench() {
	build release build/test/vscsid-in-lockstep
	build release build/test/simulator.so
	build tsan build/tsan/test/vscsid-traced
	run_pytest "benchmark harness" 10 release test/bench
}

stage_install() {
	# One process, as the tests share one clone.
	run_pytest "install tests" 15 release test/install --numprocesses 0 \
		--ignore test/install/test_systemd.py
}

stage_service() {
	step "service tests" 60 "$TOOLS/pytest" -q --exitfirst test/install/test_systemd.py
}

stage_fuzz() {
	step fuzz 10 make --no-print-directory -j"$CORES" fuzz
}

stage_guest() {
	build release model-daemon
	# The longest first, so that none runs on alone at the end. pytest drops the repeats.
	run_pytest "guest tests" 45 release --dist loadfile --no-loadscope-reorder \
		test/guest/test_{nvme,scsi_conformance,life_cycle,disks,migration,nvme_whole_path,*}.py
}

stage_races() {
	build tsan model-daemon
	# TSan cannot see the locks inside Ceph's libraries, so it takes each completion for a race.
	run_pytest "all daemon tests" 60 tsan test/daemon --ignore-glob '*ceph.py'
}

stage_soak() {
	VSCSI_SOAK=1 run_pytest "soak tests" 180 release -m soak --timeout 3600 --durations 0
	local name
	for name in $(grep -l VSCSI_SOAK test/unit/*_test.c | xargs basename -s .c); do
		build release "build/test/$name" && step "$name (soak)" 180 env VSCSI_SOAK=1 "build/test/$name"
	done
}

stage_hugepages() {
	VSCSI_HUGEPAGES=1 run_pytest "guests on hugepages" 15 release test/guest/test_disks.py
}

stages=("${@:-${DEFAULT_STAGES[@]}}")
for stage in "${stages[@]}"; do
	if ! declare -F "stage_$stage" >/dev/null; then
		echo "Usage: $0 [STAGE]..."
		echo "Stages that run by default: ${DEFAULT_STAGES[*]}"
		echo "Others: ${OTHER_STAGES[*]}"
		[[ $stage == --help ]] && exit 0 || exit 2
	fi
done

trap 'exit 130' INT
mkdir -p build
install_tools
step configure 2 ./configure --enable-werror --with-rbd || give_up
for stage in "${stages[@]}"; do
	"stage_$stage"
done
finish_tidy
summarise
