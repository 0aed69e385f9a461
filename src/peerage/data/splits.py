"""A text dataset and its train/validation split."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from peerage.data.documents import TextBlock, has_records, read_blocks
from peerage.data.options import ReaderOptions
from peerage.data.progress import track_progress
from peerage.data.sources import DataSources, find_sources

# Sizes are in characters. A document is a single block unless it is a large fraction of the dataset.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE, _MIN_BLOCK_COUNT = 512, 1 << 18, 100
_MAX_VALIDATION_SIZE = 4 << 20
_MAX_TOKENIZER_SAMPLE_SIZE = 16 << 20


def hash_block(block: TextBlock) -> int:
    return int.from_bytes(hashlib.sha256(block.text.encode()).digest()[:8])


class DatasetSplit(NamedTuple):
    validation_blocks: list[TextBlock]
    held_out_hashes: set[int]  # Blocks with these hashes are excluded from training.
    tokenizer_sample: list[str]  # The part of the training split that the tokenizer is trained on.


class TextDataset:
    """The documents in a set of sources. The constructor reads them once, to validate and fingerprint them.

    If `sources` is None, they are found from `patterns` with the default options and `text_field`.
    """

    def __init__(self, patterns: Sequence[str], text_field: str, sources: DataSources | None = None) -> None:
        self.sources = sources or find_sources(patterns, ReaderOptions(text_field=text_field))
        self.name = self.sources.name
        self.character_count = self.empty_record_count = 0
        self._splits: dict[float, DatasetSplit] = {}
        digest = hashlib.sha256()
        for text, ends_document in track_progress(self._validate_blocks(), "Reading"):
            self.character_count += len(text)
            digest.update(text.encode() + b"\xff" * ends_document)
        self.fingerprint = digest.hexdigest()

    def _validate_blocks(self) -> Iterator[TextBlock]:
        def count_empty_record() -> None:
            self.empty_record_count += 1

        options = self.sources.options
        for source in self.sources.sources:
            previous_count = self.character_count
            yield from read_blocks(source, options, _MAX_BLOCK_SIZE, count_empty_record)
            if self.character_count == previous_count and str(source) in self.sources.patterns:
                field = f" in the field {options.text_field!r}" if has_records(source) else ""
                raise ValueError(f"{source}: the file contains no text{field}")
        if not self.character_count:
            raise ValueError(f"{self.name}: contains no text")

    def describe(self) -> str:
        """Return the dataset's size and what was skipped, for the log."""
        description = self.sources.describe(f"{self.character_count:,} characters")
        if self.empty_record_count:
            description += (
                f"\nskipped {self.empty_record_count:,} record(s) whose text is null, missing or blank"
            )
        return description

    def iterate_blocks(self) -> Iterator[TextBlock]:
        block_size = min(max(self.character_count // _MIN_BLOCK_COUNT, _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
        for source in self.sources.sources:
            yield from read_blocks(source, self.sources.options, block_size)

    def get_split(self, validation_fraction: float) -> DatasetSplit:
        if validation_fraction not in self._splits:
            self._splits[validation_fraction] = self._compute_split(validation_fraction)
        return self._splits[validation_fraction]

    def _compute_split(self, validation_fraction: float) -> DatasetSplit:
        """Hold out the blocks with the lowest hashes, so that duplicates are always in the same split."""
        target_size = min(validation_fraction * self.character_count, _MAX_VALIDATION_SIZE)
        # Holding out a block with many duplicates could remove most of the training split.
        max_removed_size = (validation_fraction + 0.25) * self.character_count
        candidates, counts = self._find_lowest_hashes(_MAX_VALIDATION_SIZE + _MAX_TOKENIZER_SAMPLE_SIZE)
        held_out: dict[int, TextBlock] = {}
        held_out_size = removed_size = 0
        for block_hash, block in candidates.items():
            size_with_duplicates = counts[block_hash] * len(block.text)
            if held_out_size < target_size and removed_size + size_with_duplicates <= max_removed_size:
                held_out[block_hash] = block
                held_out_size += len(block.text)
                removed_size += size_with_duplicates
        sample = [block.text for block_hash, block in candidates.items() if block_hash not in held_out]
        # A dataset of one repeated block cannot be split, so its validation text is its training text.
        return DatasetSplit(list(held_out.values() or candidates.values()), set(held_out), sample)

    def _find_lowest_hashes(self, max_size: int) -> tuple[dict[int, TextBlock], Counter[int]]:
        """Return the distinct blocks with the lowest hashes, sorted by hash, and their occurrence counts.

        The blocks have at most `max_size` characters in total.
        """
        blocks: dict[int, TextBlock] = {}
        counts: Counter[int] = Counter()
        negated_hash_heap: list[int] = []
        total_size, hash_limit = 0, 2**64
        for block in track_progress(self.iterate_blocks(), "Splitting", self.character_count):
            block_hash = hash_block(block)
            if block_hash >= hash_limit:
                continue
            counts[block_hash] += 1
            if block_hash not in blocks:
                blocks[block_hash], total_size = block, total_size + len(block.text)
                heapq.heappush(negated_hash_heap, -block_hash)
            while total_size > max_size:
                hash_limit = -heapq.heappop(negated_hash_heap)
                total_size -= len(blocks.pop(hash_limit).text)
                del counts[hash_limit]
        return dict(sorted(blocks.items())), counts
