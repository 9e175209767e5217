#!/bin/sh
# A test guest's first process. It runs the commands that qemu.py sends over a virtio serial port.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
modprobe -a virtio_pci virtio_console

# The port's node appears before it can be opened. Without "command", a failed exec ends the shell.
until set -- /dev/vport*p1 && [ -e "$1" ] && command exec 3<>"$1"; do
	usleep 10000
done
printf '\n@ready\n' >&3

# Each command has its own process, so one that hangs can still be asked for its output.
while read -r number escaped <&3; do
	(
		(eval "$(printf %b "$escaped")") </dev/null >"/run/output.$number" 2>&1 3>&-
		status=$?
		printf '@begin %s\n' "$number"
		cat "/run/output.$number"
		rm "/run/output.$number"
		printf '@end %s %s\n' "$number" "$status"
	) >&3 &
done
