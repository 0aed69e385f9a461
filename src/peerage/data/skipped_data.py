"""A check that the files that a directory or an archive skips are auxiliary files, and not its dataset.

The names do not tell a corpus with a table of metadata from a table of documents with notes. The sizes do.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from peerage.data.documents import has_records, read_blocks
from peerage.data.files import DataFile, list_archive_members
from peerage.data.formats import (
    UNSUPPORTED_ADVICE,
    UNSUPPORTED_SUFFIXES,
    detect_format,
    get_suffix_format,
    is_documentation,
    is_source_code,
)
from peerage.data.options import ReaderOptions

# The largest size of the skipped text, relative to the selected files. Source trees often have data files.
_MAX_SKIPPED_RATIO, _MAX_SKIPPED_RATIO_IN_SOURCE_TREE = 0.1, 1.0
_MIN_CORPUS_BYTES = 100_000
_COMPRESSION_RATIO = 3
_SAMPLE_BYTES = 1 << 14
_ASCII_NON_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha())
_AUXILIARY_NAME = re.compile(
    r"(package|manifest|vocab|encoder|dataset_infos?|tokenizer.*|.*config|.*[-.]lock)\.json"
    r"|(.*model|weights).*\.(bin|npy)|(make|docker)file",
    re.IGNORECASE,
)
# Files with these suffixes often contain datasets, but their text cannot be measured.
_OPAQUE_SUFFIXES = {
    *UNSUPPORTED_SUFFIXES,
    *("", ".dat", ".data", ".raw", ".tokens", ".fasta", ".fa", ".db", ".warc", ".bin", ".npy", ".zip"),
}


def check_skipped_files(
    pattern: str, selected: Sequence[DataFile], skipped: Sequence[DataFile], options: ReaderOptions
) -> None:
    """Raise if the `skipped` files of `pattern` may hold too much text to be auxiliary to the `selected`."""
    if not skipped or options.data_format == "text":
        return
    selected_size = _estimate_corpus_size(selected)
    max_ratio = _MAX_SKIPPED_RATIO_IN_SOURCE_TREE if is_source_tree(selected) else _MAX_SKIPPED_RATIO

    skipped = [file for file in _expand_archives(skipped, selected) if not _is_auxiliary(file)]
    text_sizes = {file: _estimate_text_size(file) for file in skipped if _is_measurable(file)}
    if sum(text_sizes.values()) > max_ratio * selected_size:
        raise _create_error(pattern, max(text_sizes, key=text_sizes.__getitem__), selected, options)
    if selected_size < _MIN_CORPUS_BYTES:
        opaque_files = [file for file in skipped if file not in text_sizes]
        if selected_size or not selected:  # A README alone describes the other files, whatever their format.
            opaque_files = _find_opaque_files(opaque_files, options)
        if sum(map(_estimate_size, opaque_files)) > selected_size:
            raise _create_error(pattern, max(opaque_files, key=_estimate_size), selected, options)


def is_source_tree(files: Sequence[DataFile]) -> bool:
    """Return whether `files` are mostly source code."""
    return 2 * _estimate_corpus_size(filter(is_source_code, files)) > _estimate_corpus_size(files)


def _expand_archives(skipped: Sequence[DataFile], selected: Sequence[DataFile]) -> list[DataFile]:
    """Replace each readable ZIP archive with its members, without those that were extracted beside it."""
    extracted = {(file.location.name, file.size) for file in selected}
    files = []
    for file in skipped:
        members = [file]
        if file.format == "zip" and file.member is None:
            with suppress(ValueError):
                members = [
                    DataFile(member.path, member.member, get_suffix_format(member))
                    for member in list_archive_members(file.path)
                    if (member.location.name, member.size) not in extracted
                ]
        files += members
    return files


def _is_auxiliary(file: DataFile) -> bool:
    return is_documentation(file) or bool(_AUXILIARY_NAME.fullmatch(file.location.name))


def _is_measurable(file: DataFile) -> bool:
    return file.format == "text" or has_records(file)


def _estimate_size(file: DataFile) -> int:
    return file.size * (_COMPRESSION_RATIO if file.compression else 1)


def _estimate_corpus_size(files: Iterable[DataFile]) -> int:
    return sum(_estimate_size(file) for file in files if not is_documentation(file))


def _estimate_text_size(file: DataFile) -> float:
    """Extrapolate the number of letters from the start of `file`. A table of numbers has almost none."""
    with suppress(ValueError, OSError), file.open() as stream:
        sample = stream.read(_SAMPLE_BYTES)
        size = len(sample) if len(sample) < _SAMPLE_BYTES else _estimate_size(file)
        return size * len(sample.translate(None, _ASCII_NON_LETTERS)) / max(len(sample), 1)
    return _estimate_size(file)


def _find_opaque_files(files: Sequence[DataFile], options: ReaderOptions) -> list[DataFile]:
    """Return the `files` with a suffix of datasets, or with that of a file of JSON Lines."""
    files_by_suffix = defaultdict(list)
    for file in files:
        files_by_suffix[file.suffix].append(file)
    return [
        file
        for suffix, group in files_by_suffix.items()
        if suffix in _OPAQUE_SUFFIXES or detect_format(max(group, key=_estimate_size), options) == "json"
        for file in group
    ]


def _create_error(
    pattern: str, file: DataFile, selected: Sequence[DataFile], options: ReaderOptions
) -> ValueError:
    message = _describe_skip_cause(file, options)
    if not selected:
        return ValueError(message)
    largest = max(selected, key=_estimate_size)
    message += f". Without this file, {pattern} gives only {len(selected):,} other file(s), such as {largest}"
    if all(other.format == "text" for other in selected):
        return ValueError(f"{message}; to read only those, pass --data-format text")
    if largest.member is not None:
        return ValueError(f"{message}; to read only those, extract them and pass their paths")
    example = shlex.quote(str(Path(largest.path.parent, f"*{largest.path.suffix}")))
    return ValueError(f"{message}; to read only those, pass their paths or a glob such as {example}")


def _describe_skip_cause(file: DataFile, options: ReaderOptions) -> str:
    """Return the error of the reader of `file`, which lists its fields, or else how to read the file."""
    if has_records(file):
        try:
            next(read_blocks(file, options, _SAMPLE_BYTES), None)
        except ValueError as error:
            return str(error)
    if file.suffix in UNSUPPORTED_SUFFIXES:
        advice = UNSUPPORTED_ADVICE
    elif file.member is None:
        advice = "to read it, pass its path or a glob"
    else:
        advice = "to read it, extract it and pass its path"
    return f"{file}: may be the dataset, but is skipped; {advice}"
