"""The `icf` command. Modules that need pandas or torch are imported only when a command runs, so --help is fast."""

from icf.cli.program import main

__all__ = ["main"]
