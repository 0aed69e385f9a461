"""Imports of optional dependencies."""

import importlib
from typing import Any


def import_extra(module_name: str, extra: str, purpose: str) -> Any:
    """Import a module that the package extra `extra` installs. `purpose` starts the error message."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ValueError(f"{purpose} requires `pip install 'peerage[{extra}]'`") from error
