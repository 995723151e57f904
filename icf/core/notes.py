"""Notes: warnings about a user's data, which the command line prints as single lines."""

import os
import warnings
from pathlib import Path

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


def emit_note(message: str) -> None:
    """Attribute the warning to the first caller outside this package."""
    warnings.warn(message, skip_file_prefixes=(_PACKAGE_PREFIX,))
