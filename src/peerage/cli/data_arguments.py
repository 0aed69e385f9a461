"""The flags that select the data which a trained model is run on."""

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from peerage.cli.parsing import add_options
from peerage.cli.printing import log_to_stream, print_text
from peerage.data.options import DATA_HELP, ReaderOptions
from peerage.runs.config import TrainConfig
from peerage.utils.options import format_flag

if TYPE_CHECKING:
    from peerage.data.token_cache import TokenizedText
    from peerage.models.text_generation import TextGenerator


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--data` and the flags of `ReaderOptions`. Only those of the latter that are passed are parsed."""
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        help=f"{DATA_HELP} to run the model on (default: the run's validation split)",
    )
    parser.add_argument(
        "--text-field",
        default=argparse.SUPPRESS,
        metavar="TEXT",
        help="name of the JSON field or table column that contains the text of --data (default: the run's)",
    )
    add_options(parser, ReaderOptions(), exclude={"text_field"})


def read_evaluation_tokens(
    run_directory: str | os.PathLike[str],
    model: "TextGenerator",
    data: Sequence[str] | None,
    reader_flags: dict[str, Any],
) -> "TokenizedText":
    """Return the tokens of `data`, or by default the run's validation split. Progress goes to stderr."""
    from peerage.data.corpus import check_text_field_is_used, get_tokens, open_dataset
    from peerage.runs.directories import GraftDirectory
    from peerage.runs.training_run import TrainingRun

    if reader_flags and not data:
        raise ValueError(f"{format_flag(next(iter(reader_flags)))} requires --data")
    with log_to_stream(sys.stderr, "peerage.data"):
        if data:
            options = get_reader_options(model, reader_flags)
            dataset = open_dataset(data, options, "validation")
            if "text_field" in reader_flags:
                check_text_field_is_used(options.text_field, [dataset.sources])
        elif GraftDirectory(run_directory).exists():
            return _read_finetuning_tokens(run_directory, model)
        elif isinstance(model.config, TrainConfig):
            return TrainingRun(run_directory).get_validation_tokens(model.tokenizer)
        else:
            raise ValueError(f"{run_directory}: a Hugging Face model has no validation split; pass --data")
        print_text(dataset.describe(), file=sys.stderr)
        return get_tokens(dataset, model.tokenizer)


def get_reader_options(model: "TextGenerator", reader_flags: dict[str, Any]) -> ReaderOptions:
    """The run's encoding and format are not inherited: they could silently misread other files."""
    return ReaderOptions(**{"text_field": model.config.text_field} | reader_flags)


def _read_finetuning_tokens(
    graft_directory: str | os.PathLike[str], model: "TextGenerator"
) -> "TokenizedText":
    """A graft has no validation split, so it is evaluated on its finetuning data."""
    from peerage.data.corpus import get_tokens, open_dataset, reopen_data
    from peerage.facts.encoding import tokenize_facts
    from peerage.facts.records import read_facts
    from peerage.runs.training_run import FinetuningRun

    if not (config := model.config).data:
        raise ValueError(f"{graft_directory}: the graft has no recorded finetuning data; pass --data")
    if config.method == "subjects":
        facts = read_facts(config.data, config, has_chat_template=model.chat_template is not None)
        print_text(facts.description, file=sys.stderr)
        return tokenize_facts(model, facts)
    fingerprint = FinetuningRun(graft_directory).read_record().dataset_fingerprints[0]
    dataset = reopen_data(functools.partial(open_dataset, config.data, config), fingerprint)
    print_text(dataset.describe(), file=sys.stderr)
    return get_tokens(dataset, model.tokenizer)
