"""The guest's part of scripts/demo.sh: `python3 -m support.qemu_demo FOLDER SOCKET`."""

import sys

from support.qemu import Guest, vhost_scsi
from support.qemu_load import verifying_fio

COMMANDS = [
    "uname -sr",
    "dmesg | grep -E 'Direct-Access|logical blocks'",
    "echo 'Hello from the guest' | dd of=/dev/sda conv=sync oflag=direct status=none",
    "dd if=/dev/sda count=1 iflag=direct status=none | grep -ao 'Hello from the guest'",
]


def main(folder, socket_path):
    guest = Guest(folder, vhost_scsi(socket_path))
    with guest:
        for command in COMMANDS:
            print(f"guest# {command}\n{guest.check(command)}", end="", flush=True)
        guest.check(verifying_fio("/dev/sda", mib=32, options="--offset=1m"))
        guest.assert_no_io_errors()
        print("The guest wrote 32 MiB with fio, and read every byte of it back.")
        guest.show_logs = False


if __name__ == "__main__":
    main(*sys.argv[1:])
