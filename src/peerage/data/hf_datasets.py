"""Datasets that the Hugging Face `datasets` library loads, named `hf:NAME[:CONFIG[:SPLIT]]`."""

from pathlib import Path
from typing import Any

from peerage.data.arrow_records import BATCH_ROW_COUNT, enumerate_column_values
from peerage.data.fields import FieldValues, select_field
from peerage.utils.extras import import_extra

_PREFIX = "hf:"


def is_hf_pattern(pattern: str) -> bool:
    return pattern.startswith(_PREFIX)


def make_hf_pattern_absolute(pattern: str) -> str:
    """Return `pattern` with an absolute path as its name, if that is a local directory."""
    name, separator, selection = pattern.removeprefix(_PREFIX).partition(":")
    return f"{_PREFIX}{_resolve_name(name)}{separator}{selection}"


def _resolve_name(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.is_dir() else name


def _load_split(datasets: Any, name: str, config_name: str | None, split: str) -> Any:
    if not Path(name, "dataset_dict.json").exists():
        return datasets.load_dataset(name, config_name, split=split)
    splits = datasets.load_from_disk(name)  # `load_dataset` cannot read the output of `save_to_disk`.
    if config_name or split not in splits:
        raise ValueError(f"a saved dataset has no configs, and its splits are {list(splits)}")
    return splits[split]


class HFDataset:
    """One split of a dataset on the Hub or in a local directory. The library caches and memory-maps it."""

    format = "arrow"

    def __init__(self, pattern: str, default_split: str) -> None:
        self._pattern = pattern
        # A split can contain a colon, as in `train[:10%]`.
        name, config_name, split = [*pattern.removeprefix(_PREFIX).split(":", 2), "", ""][:3]
        if not name:
            raise ValueError(f"{pattern}: expected hf:NAME[:CONFIG[:SPLIT]]")
        self.identity = _resolve_name(name), config_name or None, split or default_split
        datasets = import_extra("datasets", "datasets", f"{pattern}: reading a Hugging Face dataset")
        try:
            self._dataset = _load_split(datasets, *self.identity)
        except Exception as error:  # The library passes on the errors of its HTTP client and file readers.
            reason = " ".join(str(error).split())
            raise ValueError(f"{pattern}: cannot load this hf:NAME[:CONFIG[:SPLIT]] ({reason})") from error

    def __str__(self) -> str:
        return self._pattern

    def read_values(self, text_field: str) -> FieldValues:
        field = select_field(str(self), text_field, self._dataset.column_names)
        batches = self._dataset.select_columns(field).with_format("arrow").iter(16 * BATCH_ROW_COUNT)
        return enumerate_column_values(batches, field)
