"""The training and validation data of a run, each of which is either text or token shards."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from peerage.data.documents import has_records
from peerage.data.options import CorpusOptions, ReaderOptions
from peerage.data.shards import ShardArray, TokenShards
from peerage.data.sources import DataSources, Split, find_sources
from peerage.data.splits import TextDataset
from peerage.data.token_cache import (
    Corpus,
    TokenizedText,
    get_tokenizer,
    prepare_corpus,
    tokenize_dataset,
    tokenize_validation_dataset,
    tokenize_validation_split,
)
from peerage.data.tokenizer import Tokenizer

type Dataset = TextDataset | TokenShards


def open_dataset(
    patterns: Sequence[str], options: ReaderOptions, split: Split = "train", *, legacy: bool = False
) -> Dataset:
    """Open the text or the token shards that `patterns` match. The arguments are those of `find_sources`."""
    return _open_sources(find_sources(patterns, options, split, legacy=legacy))


def _open_sources(sources: DataSources) -> Dataset:
    if any(source.format == "tokens" for source in sources.sources):
        return TokenShards(sources)
    return TextDataset(sources.patterns, sources.options.text_field, sources)


def get_tokens(dataset: Dataset, tokenizer: Tokenizer) -> TokenizedText:
    """Return the tokens of all of `dataset`."""
    if isinstance(dataset, TextDataset):
        return tokenize_dataset(dataset, tokenizer)
    return _wrap_shard_array(dataset.open_array(tokenizer))


def _wrap_shard_array(ids: ShardArray) -> TokenizedText:
    return TokenizedText(cast(NDArray[Any], ids), None)  # The consumers need only `len` and indexing.


def check_text_field_is_used(text_field: str, datasets: Sequence[DataSources]) -> None:
    """Raise if `text_field` is not the default, but no source of `datasets` has fields."""
    sources = (source for dataset in datasets for source in dataset.sources)
    if text_field != ReaderOptions().text_field and not any(map(has_records, sources)):
        raise ValueError(
            f"--text-field {text_field} selects nothing: no file of {datasets[0].name} has such a field; "
            f"omit the flag, or pass --data-format json or csv"
        )


class _Fingerprinted(Protocol):
    @property
    def fingerprint(self) -> str: ...


def reopen_data[Data: _Fingerprinted](open_data: Callable[..., Data], fingerprint: str) -> Data:
    """Return `open_data()`, or `open_data(legacy=True)` if only that has the stored `fingerprint`.

    Version 0.3 selected other files from some directories, and its runs must resume on those.
    """

    def open_legacy_data() -> Data | None:
        with suppress(ValueError):
            if (data := open_data(legacy=True)).fingerprint == fingerprint:
                return data
        return None

    try:
        data = open_data()
    except ValueError:
        if legacy_data := open_legacy_data():
            return legacy_data
        raise
    return data if data.fingerprint == fingerprint else open_legacy_data() or data


class TrainingData:
    """The datasets of `--data` and `--validation-data`. By default, a part of `--data` is held out."""

    def __init__(self, options: CorpusOptions, *, legacy: bool = False) -> None:
        self._options = options
        sources, validation_sources = find_sources(options.data, options, legacy=legacy), None
        if options.validation_data:
            validation_sources = find_sources(options.validation_data, options, "validation")
            sources.exclude(
                {source.identity for source in validation_sources.sources}, "in --validation-data"
            )
        elif sources.validation_files:
            patterns = [f"the validation split of {sources.name}"]
            validation_sources = DataSources(patterns, options, [*dict.fromkeys(sources.validation_files)])
            # A glob such as `corpus/**` matches both a directory and the files of its validation split.
            sources.exclude({file.identity for file in sources.validation_files}, "the validation split")
            for file in sources.validation_files:
                sources.skip_reasons.pop(file.location, None)
        self.train = _open_sources(sources)
        self.validation = None if validation_sources is None else _open_sources(validation_sources)
        self.datasets = [dataset for dataset in (self.train, self.validation) if dataset is not None]

    @functools.cached_property
    def fingerprint(self) -> str:
        if self.validation is None:
            return self.train.fingerprint
        key = f"{self.train.fingerprint} {self.validation.fingerprint} {self._options.validation_tokens}"
        return hashlib.sha256(key.encode()).hexdigest()

    def describe(self) -> str:
        return "\n".join(dataset.describe() for dataset in self.datasets)

    def prepare_corpus(self, context: int, tokenizer: Tokenizer | None = None) -> Corpus:
        """Tokenize the data. If `tokenizer` is None, load or train the one that the options specify."""
        options, train = self._options, self.train
        if tokenizer is None and options.tokenizer is not None:
            tokenizer = Tokenizer.from_pretrained(options.tokenizer)
        if isinstance(train, TextDataset) and self.validation is None:
            corpus = prepare_corpus(train, options, tokenizer)
        elif isinstance(train, TokenShards) and self.validation is None:
            tokenizer = tokenizer or self._train_tokenizer()
            corpus = Corpus(tokenizer, *self._split_shards(train, tokenizer))
        else:
            tokenizer = tokenizer or self._train_tokenizer()
            validation_tokens = self.get_validation_tokens(tokenizer)
            corpus = Corpus(tokenizer, get_tokens(train, tokenizer), validation_tokens)
        if (token_count := len(corpus.train.ids)) <= context:
            raise ValueError(
                f"{train.name}: too short, with {token_count} training tokens for --context {context}; "
                f"add text or lower --context"
            )
        return corpus

    def _train_tokenizer(self) -> Tokenizer:
        if isinstance(self.train, TextDataset) and isinstance(self.validation, TextDataset):
            return get_tokenizer(self.train, 0.0, self._options.vocab_size)
        name = next(dataset.name for dataset in self.datasets if isinstance(dataset, TokenShards))
        raise ValueError(
            f"{name}: token shards require the --tokenizer that wrote them, such as openai-community/gpt2"
        )

    def get_validation_tokens(self, tokenizer: Tokenizer) -> TokenizedText:
        fraction, max_count = self._options.validation_fraction, self._options.validation_tokens
        if isinstance(self.validation, TextDataset):
            return tokenize_validation_dataset(
                self.validation, tokenizer, max_count, self.fingerprint, fraction
            )
        if self.validation is not None:
            return TokenizedText(self.validation.open_array(tokenizer)[: max_count + 1], None)
        if isinstance(self.train, TokenShards):
            return self._split_shards(self.train, tokenizer)[1]
        return tokenize_validation_split(self.train, fraction, tokenizer)

    def _split_shards(self, shards: TokenShards, tokenizer: Tokenizer) -> tuple[TokenizedText, TokenizedText]:
        """Hold out the last tokens."""
        ids, options = shards.open_array(tokenizer), self._options
        target_count = min(max(int(options.validation_fraction * len(ids)), 1), options.validation_tokens)
        boundary = len(ids) - target_count - 1
        return _wrap_shard_array(ids.truncate(boundary)), TokenizedText(ids[boundary:], None)
