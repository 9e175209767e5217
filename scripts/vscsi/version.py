"""--version, from the header that the daemon is built with."""

import argparse
import os
import re
from typing import Any

HEADER = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "version.h")


class ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        with open(HEADER, encoding="utf-8") as header:
            numbers = re.findall(r"#define VSCSI_VERSION_\w+\s+(\d+)", header.read())
        print(self.const, ".".join(numbers))
        parser.exit()


def add_version_option(parser: argparse.ArgumentParser, program: str) -> None:
    parser.add_argument(
        "--version", action=ShowVersion, nargs=0, const=program, help="show the version, and exit"
    )
