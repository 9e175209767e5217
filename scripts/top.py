#!/usr/bin/env python3
"""A live view of a running vscsid."""

import sys

from vscsi.top import main

if __name__ == "__main__":
    sys.exit(main())
