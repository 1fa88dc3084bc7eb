"""The command line: `python main.py` in a clone, or `jaxsgd` once installed."""

from jaxsgd.cli.commands import main

__all__ = ["main"]
