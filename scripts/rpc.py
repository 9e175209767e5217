#!/usr/bin/env python3
"""The command-line client of vscsid."""

import sys

from vscsi.shell import main

if __name__ == "__main__":
    sys.exit(main())
