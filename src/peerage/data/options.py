"""The options that control how data files are read. Each field defines a command-line flag."""

from dataclasses import dataclass
from typing import Literal

from peerage.utils.options import define_option

DATA_HELP = "files, directories, globs or hf:NAME[:CONFIG[:SPLIT]] datasets"


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    text_field: str = define_option("text", "name of the JSON field or table column that contains the text")
    data_format: Literal["auto", "text", "json", "csv", "unquoted-tsv"] = define_option(
        "auto", "format of the data files other than Parquet and Arrow; auto selects it by suffix"
    )
    encoding: str = define_option("utf-8", "encoding of text, JSON and CSV files, such as utf-16 or cp1252")
    encoding_errors: Literal["strict", "replace", "ignore"] = define_option(
        "strict", "handling of invalid bytes: raise an error, replace them with U+FFFD, or drop them"
    )


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(ReaderOptions):
    """The options that determine the training and validation tokens."""

    data: tuple[str, ...] = define_option(
        (), f"{DATA_HELP} of training text or token shards (default: Python's standard library)"
    )
    validation_data: tuple[str, ...] = define_option(
        (), f"{DATA_HELP} to validate on (default: a part of --data)"
    )
    tokenizer: str | None = define_option(
        None, "tokenizer.json path or Hugging Face model name (default: train a BPE on --data)"
    )
    vocab_size: int = define_option(
        2048, "vocabulary size of the BPE that is trained without --tokenizer", minimum=257, maximum=2**28
    )
    validation_fraction: float = define_option(
        0.05, "fraction of --data that is held out for validation, up to 4 MB", minimum=1e-6, maximum=0.5
    )
    validation_tokens: int = define_option(
        2**21,
        "maximum number of tokens to use of --validation-data, or to hold out of token shards",
        minimum=1,
    )
