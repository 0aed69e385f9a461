"""The versions of the stored format, and the migrations between them."""

from pathlib import Path
from typing import Any

FORMAT_VERSION = 3
_READABLE_VERSIONS = "1", "2", "3"

# The values that earlier formats implied for the training options that they did not store.
_IMPLIED_TRAINING_OPTIONS = {
    "activation": "gelu",  # Stored since format 2, and the others since format 3.
    "backbone": "haiku",
    "optimizer": "adamw",
    "placement": "auto",
    "query_source": "hidden",
}


def check_format_version(path: Path, version: object) -> None:
    if version is None:
        raise ValueError(f"{path}: has no format version, so peerage did not write it")
    if str(version) not in _READABLE_VERSIONS:
        raise ValueError(
            f"{path}: has format version {version}, but this release of peerage reads only versions "
            f"up to {FORMAT_VERSION}"
        )


def migrate_training_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the stored options of a training run as the current format would have stored them."""
    return _IMPLIED_TRAINING_OPTIONS | options
