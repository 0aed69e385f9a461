"""Expansion of the paths, globs and dataset names in `--data` into a list of sources."""

import dataclasses
import glob
import os
import re
import sysconfig
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from peerage.data.directories import (
    Selection,
    is_nonempty_file,
    list_directory,
    select_data_files,
    select_from_archive,
)
from peerage.data.documents import Source
from peerage.data.files import DataFile, FileFormat
from peerage.data.formats import TEXT_SUFFIXES, UNSUPPORTED_ADVICE, UNSUPPORTED_SUFFIXES, detect_format
from peerage.data.hf_datasets import HFDataset, is_hf_pattern, make_hf_pattern_absolute
from peerage.data.options import ReaderOptions
from peerage.data.skipped_data import check_skipped_files
from peerage.data.text_stream import check_encoding

type Split = Literal["train", "validation"]

# Tests, third-party packages and generated files.
_EXCLUDED_STDLIB_DIRECTORIES = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_HUB_NAME = re.compile(r"\w[\w-]*/[\w.-]+")
_MAX_LISTED_PATHS = 10


@dataclass
class DataSources:
    """The sources that `patterns` match, and the `options` to read them with."""

    patterns: Sequence[str]
    options: ReaderOptions
    sources: list[Source] = field(default_factory=list)
    validation_files: list[DataFile] = field(default_factory=list)  # The validation splits of directories.
    skip_reasons: dict[Path, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(self.patterns) or "Python's standard library"

    def describe(self, size: str) -> str:
        """Return a summary with `size` and the skipped paths, for the log."""
        description = f"{self.name}: {size} in {len(self.sources):,} file(s)"
        if skipped := [f"{path} ({reason})" for path, reason in self.skip_reasons.items()]:
            ellipsis = ", …" if len(skipped) > _MAX_LISTED_PATHS else ""
            description += (
                f"\nskipped {len(skipped):,} path(s): {', '.join(skipped[:_MAX_LISTED_PATHS])}{ellipsis}"
            )
        return description

    def exclude(self, identities: Container[Hashable], reason: str) -> None:
        """Remove the files with `identities`, unless they are all the files and each is named literally."""
        excluded = {
            file for file in self.sources if isinstance(file, DataFile) and file.identity in identities
        }
        if len(excluded) < len(self.sources):
            self.skip_reasons |= dict.fromkeys(sorted(file.location for file in excluded), reason)
            self.sources = [source for source in self.sources if source not in excluded]
        elif {file.location for file in excluded} - {Path(pattern).expanduser() for pattern in self.patterns}:
            raise ValueError(f"{self.name}: every file is {reason}")


def find_sources(
    patterns: Sequence[str], options: ReaderOptions, split: Split = "train", *, legacy: bool = False
) -> DataSources:
    """Return the distinct sources that `patterns` match, or Python's standard library if it is empty.

    `split` is selected from the directories and Hugging Face datasets that have several. With `legacy`, the
    files and their formats are those that version 0.3 selected.
    """
    check_encoding(options.encoding)
    result = DataSources(patterns, options)
    if not patterns:
        result.sources += (DataFile(path, format="text") for path in _find_stdlib_files())
    paths = {pattern: _expand_pattern(pattern) for pattern in patterns if not is_hf_pattern(pattern)}
    named_paths = {path.resolve() for matches in paths.values() for path in matches}
    for pattern in patterns:
        if is_hf_pattern(pattern):
            result.sources.append(HFDataset(pattern, split))
            continue
        previous_count = len(result.sources)
        selections = [
            _select_legacy_files(path) if legacy else _select_files(path, options) for path in paths[pattern]
        ]
        _check_selections(pattern, selections, named_paths, options)
        for selection in selections:
            files = selection.files
            if split == "validation" and selection.validation_files:
                selection.skip(files, "the training split")
                files = selection.validation_files
            else:
                selection.skip(selection.validation_files, "the validation split")
                result.validation_files += (
                    _override_format(file, options) for file in selection.validation_files
                )
            result.sources += (_override_format(file, options) for file in files)
            result.skip_reasons |= selection.skip_reasons
        if len(result.sources) == previous_count:
            raise ValueError(f"{pattern}: contains no file of text, source code, records or tokens")
    result.sources = list({source.identity: source for source in result.sources}.values())
    selected = {source.location.resolve() for source in result.sources if isinstance(source, DataFile)}
    result.skip_reasons = {
        path: reason for path, reason in result.skip_reasons.items() if path.resolve() not in selected
    }
    return result


def make_patterns_absolute(patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        make_hf_pattern_absolute(pattern)
        if is_hf_pattern(pattern)
        else str(Path(pattern).expanduser().absolute())
        for pattern in patterns
    )


def _expand_pattern(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if pattern and path.exists():
        if not path.is_dir() and not path.is_file():
            raise ValueError(
                f"{pattern}: not a regular file; the data is read more than once, so write it to a file"
            )
        if path.is_file() and not is_nonempty_file(path):
            raise ValueError(f"{pattern}: the file is empty")
        return [path]
    if pattern and (matches := sorted(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        return matches
    is_hub_name = _HUB_NAME.fullmatch(pattern) and not path.parent.exists()
    advice = f"; for a Hugging Face dataset, pass hf:{pattern}[:CONFIG[:SPLIT]]" if is_hub_name else ""
    raise FileNotFoundError(f"{pattern or repr(pattern)}: no such file or directory{advice}")


def _select_files(path: Path, options: ReaderOptions) -> Selection:
    if path.is_dir():
        skip_reasons: dict[Path, str] = {}
        selection = select_data_files(list_directory(path, skip_reasons, set()), path, options)
        selection.skip_reasons |= skip_reasons
        return selection
    if not is_nonempty_file(path):
        return Selection(skip_reasons={path: "empty"})
    file = DataFile(path)
    if file.suffix in UNSUPPORTED_SUFFIXES and options.data_format == "auto":
        raise ValueError(f"{path}: {file.suffix} files are not supported; {UNSUPPORTED_ADVICE}")
    if (file_format := detect_format(file, options) or "text") == "zip":
        return select_from_archive(path, options)
    return Selection([DataFile(path, format=file_format)])


def _check_selections(
    pattern: str, selections: Sequence[Selection], named_paths: Container[Path], options: ReaderOptions
) -> None:
    """Check the files that `pattern` skips. Those in `named_paths` are read as arguments of their own."""
    selected = [file for selection in selections for file in selection.files + selection.validation_files]
    skipped = [
        file
        for selection in selections
        for file in selection.unrecognized_files
        if file.member is not None or file.path.resolve() not in named_paths
    ]
    check_skipped_files(pattern, [*dict.fromkeys(selected)], [*dict.fromkeys(skipped)], options)


def _select_legacy_files(path: Path) -> Selection:
    selection = Selection()
    for file in list_directory(path, selection.skip_reasons, set()) if path.is_dir() else [DataFile(path)]:
        suffix = Path(file.path.name.lower().removesuffix(".gz")).suffix
        is_known = TEXT_SUFFIXES.fullmatch(suffix) or suffix in (".jsonl", ".ndjson", ".parquet")
        if is_known or file.path == path:
            is_json = suffix in (".jsonl", ".ndjson", ".json")
            file_format: FileFormat = "parquet" if suffix == ".parquet" else "json" if is_json else "text"
            selection.files.append(dataclasses.replace(file, format=file_format))
    return selection


def _override_format(file: DataFile, options: ReaderOptions) -> DataFile:
    if options.data_format == "auto" or file.format in ("parquet", "arrow"):
        return file
    return dataclasses.replace(file, format=options.data_format)


def _find_stdlib_files() -> Iterator[Path]:
    for directory, subdirectories, file_names in os.walk(sysconfig.get_path("stdlib")):
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if name.isidentifier() and name not in _EXCLUDED_STDLIB_DIRECTORIES
        )
        yield from (
            Path(directory, name)
            for name in sorted(file_names)
            if name.endswith(".py") and "sysconfigdata" not in name
        )
