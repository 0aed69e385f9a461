"""Tokenized datasets, which are cached on disk and memory-mapped."""

import array
import functools
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from peerage.data.cache_entries import ensure_entry, get_entry_path, matches_checksum
from peerage.data.documents import TextBlock
from peerage.data.options import CorpusOptions
from peerage.data.progress import track_progress
from peerage.data.splits import TextDataset, hash_block
from peerage.data.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 21
# While Python reads or converts one batch, the tokenizer's threads encode the other.
_CONCURRENT_BATCH_COUNT = 2


@dataclass(frozen=True)
class TokenizedText:
    """The concatenated token ids of documents, with the EOS token before and after each document."""

    ids: NDArray[Any]
    text_bytes: int | None  # The UTF-8 size of the documents. Token shards do not record it.


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenizedText
    validation: TokenizedText


def prepare_corpus(dataset: TextDataset, config: CorpusOptions, tokenizer: Tokenizer | None = None) -> Corpus:
    """Split and tokenize `dataset`. If `tokenizer` is None, load or train the one that `config` specifies."""
    fraction = config.validation_fraction

    def iterate_training_blocks() -> Iterator[TextBlock]:
        held_out_hashes = dataset.get_split(fraction).held_out_hashes
        return (
            block for block in _iterate_with_progress(dataset) if hash_block(block) not in held_out_hashes
        )

    if tokenizer is None and config.tokenizer is not None:
        tokenizer = Tokenizer.from_pretrained(config.tokenizer)
    if tokenizer is None:
        tokenizer = get_tokenizer(dataset, fraction, config.vocab_size)
    train = _tokenize_with_cache(tokenizer, iterate_training_blocks, "train", dataset.fingerprint, fraction)
    return Corpus(tokenizer, train, tokenize_validation_split(dataset, fraction, tokenizer))


def get_tokenizer(dataset: TextDataset, validation_fraction: float, vocab_size: int) -> Tokenizer:
    """Return the BPE that is trained on the training split of `dataset`."""

    def write_tokenizer(file: BinaryIO) -> None:
        sample = dataset.get_split(validation_fraction).tokenizer_sample
        logger.info("Training a tokenizer on %s characters", f"{sum(map(len, sample)):,}")
        file.write(Tokenizer.train(sample, vocab_size).to_json().encode())

    path = get_entry_path("tokenizer", dataset.fingerprint, validation_fraction, vocab_size).with_suffix(
        ".json"
    )
    ensure_entry(path, write_tokenizer)
    return Tokenizer.from_file(path)


def tokenize_dataset(dataset: TextDataset, tokenizer: Tokenizer) -> TokenizedText:
    """Return the tokens of all of `dataset`, without a validation split."""
    return _tokenize_with_cache(
        tokenizer, lambda: _iterate_with_progress(dataset), "all", dataset.fingerprint
    )


def tokenize_validation_split(dataset: TextDataset, fraction: float, tokenizer: Tokenizer) -> TokenizedText:
    def get_blocks() -> list[TextBlock]:
        return dataset.get_split(fraction).validation_blocks

    return _tokenize_with_cache(tokenizer, get_blocks, "validation", dataset.fingerprint, fraction)


def tokenize_validation_dataset(
    dataset: TextDataset, tokenizer: Tokenizer, max_token_count: int, fingerprint: str, fraction: float
) -> TokenizedText:
    """Return the first tokens of `dataset`, and cache them for the run with `fingerprint` and `fraction`."""
    get_blocks = functools.partial(_iterate_with_progress, dataset)
    return _tokenize_with_cache(
        tokenizer, get_blocks, "validation", fingerprint, fraction, max_token_count=max_token_count
    )


def find_validation_tokens(fingerprint: str, fraction: float, tokenizer: Tokenizer) -> TokenizedText | None:
    """Return the cached validation tokens of a run, which need no access to its data."""
    path = _get_tokens_path(tokenizer, "validation", fingerprint, fraction)
    return _map_tokens(path, tokenizer) if matches_checksum(path) else None


def _iterate_with_progress(dataset: TextDataset) -> Iterator[TextBlock]:
    logger.info("Tokenizing %s", dataset.name)
    return track_progress(dataset.iterate_blocks(), "Tokenizing", dataset.character_count)


def _get_tokens_path(tokenizer: Tokenizer, prefix: str, *cache_key: Any) -> Path:
    tokenizer_key = tokenizer.compute_fingerprint(), tokenizer.eos_token_id
    return get_entry_path(prefix, *cache_key, *tokenizer_key).with_suffix(".tokens")


def _get_token_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def _map_tokens(path: Path, tokenizer: Tokenizer) -> TokenizedText:
    """The file contains `text_bytes` as a little-endian uint64, or 0 for None, followed by the token ids."""
    ids = np.memmap(path, _get_token_dtype(tokenizer), mode="r", offset=8)
    return TokenizedText(ids, int(np.fromfile(path, "<u8", count=1)[0]) or None)


def _tokenize_with_cache(
    tokenizer: Tokenizer,
    get_blocks: Callable[[], Iterable[TextBlock]],
    prefix: str,
    *cache_key: Any,
    max_token_count: int = sys.maxsize,
) -> TokenizedText:
    """Memory-map a cache entry, after building it from `get_blocks()` if necessary.

    The entry holds an initial EOS token and up to `max_token_count` more.
    """
    path, dtype = _get_tokens_path(tokenizer, prefix, *cache_key), _get_token_dtype(tokenizer)

    def write_tokens(file: BinaryIO) -> None:
        file.write(bytes(8) + np.array(tokenizer.eos_token_id, dtype).tobytes())
        text_bytes, remaining_count = 0, max_token_count
        for ids, batch_bytes in _encode_batches(tokenizer, get_blocks()):
            file.write(ids[:remaining_count].astype(dtype).data)
            if (remaining_count := remaining_count - len(ids)) < 0:
                return  # The size of the truncated text is unknown.
            text_bytes += batch_bytes
        file.seek(0)
        file.write(text_bytes.to_bytes(8, "little"))

    ensure_entry(path, write_tokens)
    return _map_tokens(path, tokenizer)


def _encode_batches(tokenizer: Tokenizer, blocks: Iterable[TextBlock]) -> Iterator[tuple[NDArray[Any], int]]:
    """Yield the token ids and the UTF-8 size of each batch of `blocks`, in order."""

    def encode_batch(batch: list[TextBlock]) -> tuple[NDArray[Any], int]:
        texts, ids = [block.text for block in batch], array.array("I")
        for block, block_ids in zip(batch, tokenizer.encode_batch(texts), strict=True):
            ids.fromlist(block_ids)
            if block.ends_document:
                ids.append(tokenizer.eos_token_id)
        return np.asarray(ids), len("".join(texts).encode())

    with ThreadPoolExecutor(_CONCURRENT_BATCH_COUNT) as executor:
        futures: deque[Future[tuple[NDArray[Any], int]]] = deque()
        for batch in _batch_blocks(blocks):
            futures.append(executor.submit(encode_batch, batch))
            if len(futures) >= _CONCURRENT_BATCH_COUNT:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


def _batch_blocks(blocks: Iterable[TextBlock]) -> Iterator[list[TextBlock]]:
    batch, character_count = [], 0
    for block in blocks:
        batch.append(block)
        # The constant accounts for the memory overhead of each block.
        character_count += len(block.text) + 64
        if character_count >= _BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    yield batch
