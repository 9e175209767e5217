#!/usr/bin/env python3
"""The Prometheus exporter of vscsid."""

import sys

from vscsi.exporter import main

if __name__ == "__main__":
    sys.exit(main())
