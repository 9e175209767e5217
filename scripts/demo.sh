#!/bin/sh
# Builds vscsid, serves a RAM disk to a real guest, measures it, and cleans up.
set -eu
cd "$(dirname "$0")/.."

say() { printf '\n== %s\n' "$*"; }
rpc() {
	echo "\$ scripts/rpc.py $*"
	scripts/rpc.py -s "$folder/rpc.sock" "$@"
}

say "Building"
scripts/install-packages.sh demo
./configure
make --silent -j"$(nproc)"

folder=$(mktemp -d)
daemon=
clean_up() {
	if [ -n "$daemon" ] && kill "$daemon" 2>/dev/null; then
		wait "$daemon"
	fi
	rm -rf "$folder"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP

# The first and the last core that this process may use.
cores=$(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
reactor_core=${cores%%[,-]*}
load_core=${cores##*[,-]}

say "Starting the daemon on core $reactor_core, with a RAM disk of 1 GiB"
build/bin/vscsid -m "[$reactor_core]" -S "$folder" -r "$folder/rpc.sock" --state-dir "$folder/state" &
daemon=$!
scripts/rpc.py -s "$folder/rpc.sock" -r 100 framework_wait_init >/dev/null
rpc bdev_malloc_create -b Malloc0 1024 512
rpc vhost_create_scsi_controller vhost.0
rpc vhost_scsi_controller_add_target vhost.0 0 Malloc0

say "Booting a Linux guest under emulation (the first run downloads its kernel)"
PYTHONPATH="test" /usr/bin/python3 -B -S -m support.qemu_demo "$folder" "$folder/vhost.0"

say "Measuring 4 KiB random reads at depth 32, from core $load_core"
build/bin/vscsi-perf --prefill --time 3 --cpus "$load_core" "$folder/vhost.0"

say "Cleaning up"
