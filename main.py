"""Trains a config: python main.py --config=configs/digits_ring.py. See --help."""

import sys

from jaxsgd.cli import main

if __name__ == "__main__":
    sys.exit(main())
