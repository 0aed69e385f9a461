"""Selection of the data among the files of a directory or a ZIP archive."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from peerage.data.documents import has_records
from peerage.data.files import DataFile, list_archive_members
from peerage.data.formats import (
    detect_format,
    get_suffix_format,
    has_text_field,
    is_documentation,
    is_malformed,
)
from peerage.data.options import ReaderOptions
from peerage.data.skipped_data import is_source_tree

# These suffixes are also used for configs and results, so such a file is data only if it has the text field.
_GENERAL_PURPOSE_SUFFIXES = ".json", ".csv", ".tsv", ".tab", ".feather"
_TRAINING_SHARD_STEM = re.compile(r"train|.*train[-_.]?\d+")
_SHARD_STEM = re.compile(r"train|.*\d")
_SPLIT_NAMES = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev", "eval"},
    "test": {"test"},
}


@dataclass
class Selection:
    files: list[DataFile] = field(default_factory=list)
    validation_files: list[DataFile] = field(default_factory=list)
    skip_reasons: dict[Path, str] = field(default_factory=dict)
    unrecognized_files: list[DataFile] = field(default_factory=list)  # Skipped files that may hold data.

    def skip(self, files: Iterable[DataFile], reason: str) -> None:
        self.skip_reasons |= {file.location: reason for file in files}


def list_directory(directory: Path, skip_reasons: dict[Path, str], visited: set[Path]) -> Iterator[DataFile]:
    """Yield the visible, nonempty files below `directory`, and add the other paths to `skip_reasons`."""
    # Run directories are skipped, because the current run's --out may be inside --data.
    config_paths = directory / "config.json", directory / "finetune.json"
    if (directory / "metrics.jsonl").exists() and any(map(Path.exists, config_paths)):
        skip_reasons[directory] = "a run directory"
        return
    if directory.resolve() in visited:  # Symbolic links can form a cycle.
        return
    visited.add(directory.resolve())
    for path in _list_saved_dataset(directory) or sorted(directory.iterdir()):
        if _is_hidden(path.name):
            skip_reasons[path] = "hidden"
        elif path.is_dir():
            yield from list_directory(path, skip_reasons, visited)
        elif is_nonempty_file(path):
            yield DataFile(path)
        else:
            skip_reasons[path] = "empty"


def is_nonempty_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list_saved_dataset(directory: Path) -> list[Path]:
    """Return the shards of `datasets.Dataset.save_to_disk`, without the cache files that `map` adds."""
    state_path = directory / "state.json"
    if not (state_path.exists() and (directory / "dataset_info.json").exists()):
        return []
    try:
        paths = [directory / file["filename"] for file in json.loads(state_path.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{state_path}: not the state of a saved dataset ({error!r})") from error
    for path in paths:
        if not is_nonempty_file(path):
            raise ValueError(f"{path}: missing or empty, but {state_path.name} lists it")
    return paths


def select_from_archive(path: Path, options: ReaderOptions) -> Selection:
    """Select among the members of a ZIP archive as in a directory. A single member may have any suffix."""
    members = [
        member
        for member in list_archive_members(path)
        if not any(map(_is_hidden, member.location.relative_to(path).parts))
    ]
    if len(members) == 1:
        return Selection(
            [dataclasses.replace(members[0], format=detect_format(members[0], options) or "text")]
        )
    return select_data_files(members, path, options)


def select_data_files(files: Iterable[DataFile], root: Path, options: ReaderOptions) -> Selection:
    """Select the data among `files`, which are all below `root`."""
    files, selection = [_with_format(file, options) for file in files], Selection()
    shards = [file for file in files if file.format == "tokens"]
    archives = [file for file in files if file.format == "zip" and file.member is None]
    texts = [file for file in files if file.format == "text"]
    record_files = [file for file in files if has_records(file)]
    records = _select_record_files(record_files, texts, options)
    has_only_documentation = all(map(is_documentation, texts))
    selection.skip(files, "not text")
    selection.skip(record_files, f"no field {options.text_field!r}")
    selection.skip(texts, "not part of the dataset")

    if is_shard_directory := _is_shard_directory(root, shards, texts + records):
        selection.files = shards
        selection.skip(records, "not part of the dataset")
    elif not has_only_documentation:
        selected = {*texts, *records}
        selection.files = [file for file in files if file in selected]
    elif archives and not records:
        for archive in archives:
            members = select_from_archive(archive.path, options)
            selection.files += members.files + members.validation_files
            selection.skip_reasons |= members.skip_reasons
            selection.unrecognized_files += members.unrecognized_files
            del selection.skip_reasons[archive.location]
    else:
        selection.files = records or shards or texts
    if not is_shard_directory:  # Its other files are the text that the shards were made from.
        recognized = {*selection.files, *texts}
        selection.unrecognized_files += (
            file for file in files if file not in recognized and file.location in selection.skip_reasons
        )
    _separate_splits(selection, root)
    return selection


def _select_record_files(
    files: list[DataFile], texts: list[DataFile], options: ReaderOptions
) -> list[DataFile]:
    """Return the `files` of the dataset, with its invalid shards, so that their readers raise an error."""
    valid = {file for file in files if _is_dataset_file(file, options)}
    suffixes, shard_patterns = {file.suffix for file in valid}, set(map(_get_shard_pattern, valid))
    if len(valid) < len(files) and is_source_tree([*texts, *valid]):
        shard_patterns.clear()  # Numbered test fixtures need not have the same fields.
    return [
        file
        for file in files
        if file in valid
        or _get_shard_pattern(file) in shard_patterns
        or (file.suffix in suffixes and is_malformed(file, options))
    ]


def _is_shard_directory(root: Path, shards: list[DataFile], others: list[DataFile]) -> bool:
    """Return whether the `.bin` and `.npy` files are the dataset, and not the assets of a repository."""
    stems = [file.location.stem for file in shards if file.location.parent == root]
    has_only_scripts = all(file.suffix in (".py", ".sh") or is_documentation(file) for file in others)
    return any(map((_SHARD_STEM if has_only_scripts else _TRAINING_SHARD_STEM).fullmatch, stems))


def _get_shard_pattern(file: DataFile) -> tuple[str, ...]:
    """Return the words of the path of `file`, which are the same for all shards and splits of a dataset."""
    words = re.findall(r"[^\W\d_]+", str(file).lower())
    return tuple(word for word in words if not any(word in names for names in _SPLIT_NAMES.values()))


def _with_format(file: DataFile, options: ReaderOptions) -> DataFile:
    # A file with an unknown suffix is not opened, unless it has none or only a shard number.
    is_unknown = get_suffix_format(file) is None and file.suffix
    return file if is_unknown else dataclasses.replace(file, format=detect_format(file, options))


def _is_dataset_file(file: DataFile, options: ReaderOptions) -> bool:
    is_general_purpose = file.suffix in _GENERAL_PURPOSE_SUFFIXES or not get_suffix_format(file)
    is_compressed_json = file.format == "json" and file.compression is not None
    return not is_general_purpose or is_compressed_json or has_text_field(file, options)


def _separate_splits(selection: Selection, root: Path) -> None:
    """If some record files or shards are named as a training split, remove the other splits from them."""
    splits = {
        file: _get_split(file.location.relative_to(root)) for file in selection.files if file.format != "text"
    }
    if "train" in splits.values():
        selection.validation_files = [file for file in splits if splits[file] == "validation"]
        selection.skip((file for file in splits if splits[file] == "test"), "the test split")
        selection.files = [file for file in selection.files if splits.get(file) in ("train", None)]


def _get_split(relative_path: Path) -> str | None:
    """Return the split that the innermost component of `relative_path` names last."""
    for word in reversed(re.findall("[a-z]+", str(relative_path).lower())):
        for split, names in _SPLIT_NAMES.items():
            if word in names:
                return split
    return None
