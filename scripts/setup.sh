#!/bin/bash
# Moves the NVMe drives that you name between the kernel's driver and VFIO. See doc/nvme.md.
set -euo pipefail
shopt -s nullglob

readonly NAME=${0##*/}
readonly PCI=/sys/bus/pci
readonly CLASS_NVME=0x010802
readonly RULES=/run/udev/rules.d
readonly OWN_COPY=/run/vscsi-setup.sh

usage() {
	cat <<END
Usage: $NAME status [ADDRESS]...
       $NAME bind [--user USER] ADDRESS...
       $NAME unbind ADDRESS...
Move NVMe drives between the kernel and vscsid.

  status       show drives, and what uses them
  bind         hand drives to VFIO until the next boot, also when they are plugged in again
  unbind       hand drives back to the kernel
  --user USER  the user who runs vscsid (default: root)
  -h, --help   show this, and exit
  --version    show the version, and exit

An ADDRESS is a PCI address such as 0000:01:00.0. If any drive is in use, none is touched.
END
}

die() {
	echo "$NAME: $*" >&2
	exit 1
}

# ---- What sysfs says ----

link_name() {
	local target
	if target=$(readlink "$1"); then echo "${target##*/}"; fi
}

driver_of() { link_name "$PCI/devices/$1/driver"; }
has_driver() { [[ $PCI/devices/$1/driver -ef $PCI/drivers/$2 ]]; }
group_of() { link_name "$PCI/devices/$1/iommu_group"; }
is_drive() { [[ -e $PCI/devices/$1 && $(<"$PCI/devices/$1/class") == "$CLASS_NVME" ]]; }

has_iommu() {
	local group=$PCI/devices/$1/iommu_group
	[[ -e $group && ! (-e $group/name && $(<"$group/name") == vfio-noiommu) ]]
}

# The kernel's disks on a drive. The path nvme0c1n1 stands for the multipath disk nvme0n1.
disks_of() {
	local path name
	for path in "$PCI/devices/$1"/nvme/nvme*/nvme*n*; do
		name=${path##*/}
		[[ $name =~ ^(nvme[0-9]+)(c[0-9]+)?(n[0-9]+)$ ]] &&
			echo "${BASH_REMATCH[1]}${BASH_REMATCH[3]}"
	done
	return 0
}

# ---- Who uses a drive. Each function prints a line for each use. ----

processes_with() {
	local node pid tests=(-false)
	for node; do tests+=(-o -lname "$node"); done
	while IFS=/ read -r _ _ pid _ _ node; do
		echo "/$node is open in process $pid ($(cat "/proc/$pid/comm" 2>/dev/null))"
	done < <(find /proc/[0-9]*/fd -maxdepth 1 \( "${tests[@]}" \) -printf '%p%l\n' 2>/dev/null)
}

uses_of_block_device() {
	local name=$1 place holder loop
	while read -r place; do
		case $place in
		'') ;;
		'[SWAP]') echo "/dev/$name is swap space" ;;
		*) echo "/dev/$name is mounted on $place" ;;
		esac
	done < <(lsblk --nodeps --noheadings --output MOUNTPOINT "/dev/$name")
	for holder in "/sys/class/block/$name"/holders/*; do
		echo "/dev/$name is held by ${holder##*/}"
	done
	for loop in /sys/block/loop*/loop/backing_file; do
		if [[ $(<"$loop") == "/dev/$name" ]]; then
			echo "/dev/$name is held by $(cut -d/ -f4 <<<"$loop")"
		fi
	done
}

# The kernel knows of claims that we cannot see, such as a mount in another mount namespace.
kernel_claim_on() {
	python3 -ISc '
import errno, os, sys
try:
    os.open(sys.argv[1], os.O_RDONLY | os.O_EXCL)
except OSError as error:
    if error.errno == errno.EBUSY:
        print(sys.argv[1], "is claimed by a file system or a kernel driver")' "$1"
}

uses_of() {
	local disk path uses nodes=()
	if has_driver "$1" vfio-pci; then
		nodes+=("/dev/vfio/$(group_of "$1")")
	fi
	for path in "$PCI/devices/$1"/{nvme,vfio-dev}/*; do
		nodes+=("/dev/${path##*/}" "/dev/vfio/devices/${path##*/}")
	done
	for disk in $(disks_of "$1"); do
		uses=
		nodes+=("/dev/ng${disk#nvme}")
		for path in "/sys/class/block/$disk" "/sys/class/block/$disk"p*; do
			nodes+=("/dev/${path##*/}")
			uses+=$(uses_of_block_device "${path##*/}")$'\n'
		done
		grep . <<<"$uses" || kernel_claim_on "/dev/$disk"
	done
	processes_with "${nodes[@]}"
}

# ---- Checks, all made before anything changes ----

check_unused() {
	local uses
	[[ -e $PCI/devices/$1/driver ]] || return 0
	uses=$(uses_of "$1")
	[[ -z $uses ]] || die "$1 is in use, so nothing was changed. End these uses first:"$'\n'"$uses"
}

check_group() {
	local path neighbour driver
	has_iommu "$1" || die "$1 is not behind an IOMMU." \
		"Turn on VT-d or AMD-Vi in the firmware, and on Intel boot with intel_iommu=on."
	for path in "$PCI/devices/$1"/iommu_group/devices/*; do
		neighbour=${path##*/}
		[[ " ${drives[*]} " != *" $neighbour "* ]] || continue
		driver=$(driver_of "$neighbour")
		[[ $driver =~ ^(|vfio-pci|pci-stub|pcieport)$ ]] ||
			die "$1 shares its IOMMU group with $neighbour, which the driver $driver has." \
				"Name that too if it is a drive, or move this one to another slot."
	done
}

# ---- Commands ----

# With an empty driver, the kernel chooses.
rebind() {
	local device=$PCI/devices/$1
	echo "$2" >"$device/driver_override"
	if [[ -e $device/driver ]]; then echo "$1" >"$device/driver/unbind"; fi
	echo "$1" >"$PCI/drivers_probe"
}

# An idle drive must keep its power, or a restart of the daemon would empty its cache.
allow_power_off() {
	local switch=$PCI/devices/$1/d3cold_allowed
	if [[ -e $switch ]]; then echo "$2" >"$switch"; fi
}

rule_of() { echo "$RULES/90-vscsi-$1.rules"; }
reload_rules() { udevadm control --reload 2>/dev/null || true; }

# The kernel gives a drive that is plugged in again to its own driver, so udev must repeat the bind.
# It runs a copy of this script, which only root can change.
bind_again_on_return() {
	local command="/bin/bash $OWN_COPY bind${user:+ --user $(id -u -- "$user")} $1"
	[[ $0 -ef $OWN_COPY ]] && return
	install -m 644 -- "$0" "$OWN_COPY"
	mkdir -p "$RULES"
	echo "ACTION==\"add\", SUBSYSTEM==\"pci\", KERNEL==\"$1\", RUN+=\"$command\"" >"$(rule_of "$1")"
	reload_rules
}

# A kernel may have VFIO's container, or iommufd in its place.
load_vfio() {
	modprobe vfio-pci || die "This kernel has no VFIO. Install its modules."
	modprobe -q vfio_iommu_type1 || modprobe -q iommufd ||
		die "This kernel has neither vfio_iommu_type1 nor iommufd. Install its modules."
}

grant_access() {
	chown -- "$user" "/dev/vfio/$(group_of "$1")"
	if [[ ! -e /dev/vfio/vfio && -e /dev/iommu ]]; then chown -- "$user" /dev/iommu; fi
}

show_drives() {
	local drive driver group disks
	if ((${#drives[@]} == 0)); then
		for drive in "$PCI"/devices/*; do
			if is_drive "${drive##*/}"; then drives+=("${drive##*/}"); fi
		done
	fi
	((${#drives[@]})) || echo "This machine has no NVMe drive."
	for drive in "${drives[@]}"; do
		driver=$(driver_of "$drive")
		disks=$(disks_of "$drive" | paste -sd,)
		if has_iommu "$drive"; then group=$(group_of "$drive"); else group=none; fi
		echo "$drive driver=${driver:-none} iommu_group=$group${disks:+ disks=$disks}"
		uses_of "$drive" | sed 's/^/    /'
	done
	((EUID == 0)) || echo "Only root sees what other users' processes have open."
}

bind_drives() {
	local drive
	for drive in "${drives[@]}"; do
		check_group "$drive"
		has_driver "$drive" vfio-pci || check_unused "$drive"
	done
	load_vfio
	for drive in "${drives[@]}"; do
		has_driver "$drive" vfio-pci || rebind "$drive" vfio-pci || true
		if ! has_driver "$drive" vfio-pci; then
			rebind "$drive" ""
			die "vfio-pci did not take $drive. The kernel's log has the cause."
		fi
		if [[ ! -e /dev/vfio/$(group_of "$drive") ]]; then
			rebind "$drive" ""
			die "This kernel lacks VFIO's groups (CONFIG_VFIO_GROUP), which vscsid needs."
		fi
		allow_power_off "$drive" 0
		if [[ $user ]]; then grant_access "$drive"; fi
		bind_again_on_return "$drive"
		echo "$drive is bound to vfio-pci${user:+, for $user}."
	done
	if [[ $user ]]; then
		echo "The locked-memory limit of $user (ulimit -l) must cover the guests' memory."
	fi
}

unbind_drives() {
	local drive
	for drive in "${drives[@]}"; do
		has_driver "$drive" nvme || check_unused "$drive"
	done
	modprobe nvme || die "This kernel has no NVMe driver. Install its modules."
	for drive in "${drives[@]}"; do
		rm -f "$(rule_of "$drive")"
		reload_rules
		allow_power_off "$drive" 1
		has_driver "$drive" nvme || rebind "$drive" "" || true
		has_driver "$drive" nvme ||
			die "The kernel's driver did not take $drive. The kernel's log has the cause."
		echo "$drive is bound to the kernel's driver."
	done
}

command=${1:-status}
user=
drives=()
case $command in
status | bind | unbind) shift || true ;;
-h | --help) usage && exit 0 ;;
--version)
	header=$(dirname "$(realpath "$0")")/version.h
	echo "vscsi-setup $(awk '/^#define VSCSI_VERSION_/ { print $3 }' "$header" | paste -sd .)" && exit 0
	;;
*) usage >&2 && exit 2 ;;
esac

while (($#)); do
	if [[ $command == bind && $1 == --user ]]; then
		user=${2-}
		id -- "$user" &>/dev/null || die "There is no user '$user'."
		shift 2
		continue
	fi
	[[ ${1,,} =~ ^([0-9a-f]{4,8}:)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$ ]] ||
		die "'$1' is not a PCI address such as 0000:01:00.0. '$0 status' lists the drives."
	drives+=("${BASH_REMATCH[1]:-0000:}${BASH_REMATCH[2]}")
	is_drive "${drives[-1]}" || die "There is no NVMe drive at $1. '$0 status' lists the drives."
	shift
done

if [[ $command == status ]]; then
	show_drives
	exit
fi
((${#drives[@]})) || die "Name the drives to $command. '$0 status' lists them."
((EUID == 0)) || die "Only root can $command drives. Use sudo."
if [[ $command == bind ]]; then bind_drives; else unbind_drives; fi
