#!/bin/sh
# Installs whichever Debian packages are missing for a purpose: build, deb, demo or test.
set -eu
cd "$(dirname "$0")/.."

build=$(./configure --list-packages)
demo="$build busybox-static cpio debian-archive-keyring fio kmod qemu-system-x86"
deb="$build librbd-dev debhelper dh-python"
test="$demo $deb clang clang-format clang-tidy libclang-rt-14-dev shellcheck python3-venv valgrind
	python3-matplotlib libvirt-clients libvirt-daemon-driver-qemu udev
	git strace man-db e2fsprogs xfsprogs qemu-utils libiscsi-bin sg3-utils ovmf dosfstools mtools syslinux systemd-boot-efi
	cryptsetup-bin libnbd-bin libnbd-dev nbd-client python3-libnbd tmux"

case ${1-} in
build) wanted=$build ;;
deb) wanted=$deb ;;
demo) wanted=$demo ;;
test) wanted=$test ;;
*) echo "Usage: $0 build|deb|demo|test" >&2 && exit 2 ;;
esac

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		echo "$0: there is no sudo here. As root, run: $*" >&2
		exit 1
	fi
}

set --
for package in $wanted; do
	status=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>&1 || true)
	echo "$status" | grep -qx installed || set -- "$@" "$package"
done

# The guests' kernel comes from apt's Debian source, so apt needs its lists in any case.
if [ $# -gt 0 ] || [ -z "$(apt-get indextargets 'Origin: Debian')" ]; then
	as_root apt-get update --quiet ||
		echo "$0: some of apt's sources failed; going on with the others" >&2
fi
if [ $# -gt 0 ]; then
	echo "Installing $*"
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes \
		--no-install-recommends -o DPkg::Lock::Timeout=300 "$@"
fi
