"""The directories of pretraining and finetuning runs."""

import dataclasses
import functools
import os
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import torch

from peerage.data.cache_entries import get_cache_directory
from peerage.data.chat import Messages
from peerage.data.corpus import TrainingData, reopen_data
from peerage.data.options import ReaderOptions
from peerage.data.sources import make_patterns_absolute
from peerage.data.token_cache import TokenizedText, find_validation_tokens
from peerage.data.tokenizer import Tokenizer
from peerage.runs.config import PATH_OPTIONS, FinetuneConfig, TrainConfig
from peerage.runs.directories import ExportDirectory, GraftDirectory, OutputDirectory
from peerage.runs.model import TextModel
from peerage.runs.recipe import Recipe
from peerage.serialization.config_file import read_config_file, write_config_file
from peerage.serialization.versions import migrate_training_options
from peerage.utils.files import write_text_atomically
from peerage.utils.options import format_flag

# The options that a resumed run may change. Input paths may change, because the content is verified.
_MUTABLE_OPTIONS = {
    *(field.name for field in dataclasses.fields(ReaderOptions)),
    *("data", "steps", "device", "precision", "offload_tables"),
    *("eval_every", "checkpoint_every", "keep_checkpoints", "tensorboard", "wandb"),
}
_MUTABLE_PRETRAINING_OPTIONS = {
    *_MUTABLE_OPTIONS,
    *PATH_OPTIONS,
    *("accumulation", "compile", "shards", "timeout", "peak_tflops"),
}
_MUTABLE_FINETUNING_OPTIONS = _MUTABLE_OPTIONS | {"model", "background", "questions"}
# The options that determine the function that a run's weights compute, so --init-from must keep them.
_ARCHITECTURE_OPTIONS = {field.name for field in dataclasses.fields(Recipe)} - {
    *("context", "table_dtype", "moe_balance", "weight_decay"),
    *("optimizer", "lr", "muon_lr_scale", "table_lr", "output_lr_scale"),
}


class ResumableRun(OutputDirectory):
    """A directory with the config and the metrics of a training loop."""

    def __init__(self, path: str | os.PathLike[str], config_name: str) -> None:
        super().__init__(path)
        self.config_path, self.metrics_path = self.path / config_name, self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return self.config_path.exists()

    def check_same_config(self, config: Any) -> None:
        """Raise unless the run can be resumed with `config`."""
        raise NotImplementedError

    def _check_unchanged(self, saved: Any, requested: Any, mutable_options: Container[str]) -> None:
        for name, old_value in dataclasses.asdict(saved).items():
            if name not in mutable_options and (new_value := getattr(requested, name)) != old_value:
                raise ValueError(
                    f"{self.path}: the run was started with {format_flag(name)} {old_value}, "
                    f"and cannot resume with {new_value}"
                )


class TrainingRun(ResumableRun):
    """The config, tokenizer, checkpoint and metrics of a `TextModel`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "config.json")
        self.tokenizer_path = self.path / "tokenizer.json"
        self.checkpoint_path = self.path / "checkpoint.safetensors"

    def write_config(self, config: TrainConfig, fingerprint: str, tokenizer: Tokenizer) -> None:
        options = dataclasses.asdict(config) | {
            "data": make_patterns_absolute(config.data),
            "validation_data": make_patterns_absolute(config.validation_data),
            "tokenizer": config.tokenizer and _make_local_path_absolute(config.tokenizer),
            "init_from": config.init_from and _make_local_path_absolute(config.init_from),
        }
        write_config_file(self.config_path, {"text_sha256": fingerprint, **options})
        write_text_atomically(self.tokenizer_path, tokenizer.to_json())

    def read_config(self) -> tuple[TrainConfig, str]:
        """Return the config and the fingerprint of the dataset."""
        if GraftDirectory(self.path).exists():
            raise ValueError(f"{self.path}: contains a graft for a Hugging Face model, not a training run")
        if not self.checkpoint_path.exists() and ExportDirectory(self.path).exists():
            raise ValueError(f"{self.path}: contains a transformers model, not a training run")
        if not self.exists():
            reason = "not a training run (no config.json)" if self.path.exists() else "no such directory"
            raise FileNotFoundError(f"{self.path}: {reason}")

        def build_config(text_sha256: str, **options: Any) -> tuple[TrainConfig, str]:
            return TrainConfig(**migrate_training_options(options)), text_sha256

        return read_config_file(self.config_path, build_config, "a valid training config")

    def build_meta_model(self) -> TextModel:
        """Return the checkpoint's model on the meta device."""
        config, _ = self.read_config()
        if not self.checkpoint_path.exists():
            raise FileNotFoundError(f"{self.path}: missing {self.checkpoint_path.name}")
        tokenizer = Tokenizer.from_file(self.tokenizer_path)
        with torch.device("meta"):
            return TextModel(config, tokenizer)

    def check_same_config(self, config: TrainConfig) -> None:
        if FinetuningRun(self.path).exists():
            raise ValueError(
                f"{self.path}: the run was written by `peerage finetune`; resume it with that command"
            )
        saved, _ = self.read_config()
        self._check_unchanged(saved, config, _MUTABLE_PRETRAINING_OPTIONS)
        self._check_same_tokenizer(config, saved)

    def check_can_initialize(self, config: TrainConfig) -> None:
        """Raise unless the weights and the tokenizer of this run fit a new run with `config`."""
        saved = self.build_meta_model().config
        names = _ARCHITECTURE_OPTIONS | ({"context"} if saved.positions == "learned" else set())
        for name in sorted(names):
            if (old_value := getattr(saved, name)) != (new_value := getattr(config, name)):
                raise ValueError(
                    f"--init-from {self.path}: its weights require {format_flag(name)} {old_value}, "
                    f"not {new_value}"
                )
        if config.vocab_size != saved.vocab_size:
            raise ValueError(
                f"--init-from {self.path}: its tokenizer is reused, so --vocab-size cannot change"
            )
        self._check_same_tokenizer(config, saved)

    def _check_same_tokenizer(self, config: TrainConfig, saved: TrainConfig) -> None:
        if config.tokenizer not in (None, saved.tokenizer) and self.tokenizer_path.exists():
            new_tokenizer = Tokenizer.from_pretrained(config.tokenizer)
            saved_tokenizer = Tokenizer.from_file(self.tokenizer_path)
            if new_tokenizer.compute_fingerprint() != saved_tokenizer.compute_fingerprint():
                raise ValueError(
                    f"{self.path}: --tokenizer {config.tokenizer} differs from the run's tokenizer"
                )

    def open_data(self, config: TrainConfig) -> TrainingData:
        """Open the data that `config` names. Raise unless the run was started on the same content."""
        _, fingerprint = self.read_config()
        data = reopen_data(functools.partial(TrainingData, config), fingerprint)
        if data.fingerprint != fingerprint:
            flags = f"--data {data.train.name}"
            if data.validation is not None:
                flags += f" or --validation-data {data.validation.name}"
            raise ValueError(f"{self.path}: the content of {flags} differs from the run's training text")
        return data

    def get_validation_tokens(self, tokenizer: Tokenizer) -> TokenizedText:
        """Return the run's validation tokens. The data is opened only if they are not in the cache."""
        config, fingerprint = self.read_config()
        if tokens := find_validation_tokens(fingerprint, config.validation_fraction, tokenizer):
            return tokens
        try:
            data = self.open_data(config)
        except OSError as error:
            raise ValueError(
                f"the validation tokens in {get_cache_directory()} are missing or corrupt, "
                f"and rebuilding them requires the training text ({error})"
            ) from error
        return data.get_validation_tokens(tokenizer)


class FinetuningRecord(NamedTuple):
    """The content of `finetune.json`."""

    config: FinetuneConfig
    dataset_fingerprints: tuple[str, ...]
    initial_losses: dict[str, float]
    model_checksums: dict[str, int]


class FinetuningResult(NamedTuple):
    """The losses `new` and `background`, and `recall` if there were questions."""

    before: dict[str, float]
    after: dict[str, float]
    questions_description: str
    example_prompt: str | Messages | None = None


class FinetuningRun(ResumableRun):
    """The config and metrics of `finetune`. Its path is also a `TrainingRun` or a `GraftDirectory`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "finetune.json")

    def write_record(self, record: FinetuningRecord) -> None:
        config = record.config
        options = dataclasses.asdict(config) | {
            "model": _make_local_path_absolute(config.model),
            "data": make_patterns_absolute(config.data),
            "background": make_patterns_absolute(config.background),
            "questions": make_patterns_absolute(config.questions),
        }
        values = {"text_sha256": record.dataset_fingerprints, "before": record.initial_losses, **options}
        write_config_file(self.config_path, values | {"model_crc32": record.model_checksums})

    def read_record(self) -> FinetuningRecord:
        def build_record(
            text_sha256: Any, before: Any, model_crc32: Any = (), **options: Any
        ) -> FinetuningRecord:
            options.setdefault("method", "sparse")  # Format version 2 had no other.
            return FinetuningRecord(FinetuneConfig(**options), text_sha256, before, dict(model_crc32))

        return read_config_file(self.config_path, build_record, "a valid finetuning config")

    def check_same_config(self, config: FinetuneConfig) -> None:
        self._check_unchanged(self.read_record().config, config, _MUTABLE_FINETUNING_OPTIONS)

    def check_same_inputs(self, record: FinetuningRecord) -> None:
        """Raise unless the run was started on the data and from the model that `record` describes."""
        saved = self.read_record()
        if tuple(saved.dataset_fingerprints) != record.dataset_fingerprints:
            raise ValueError(f"{self.path}: was started with other --data or --background")
        message = f"{self.path}: was started from a model other than {record.config.model}"
        for name, checksum in saved.model_checksums.items():
            if record.model_checksums.get(name) != checksum:
                raise ValueError(f"{message}: its {name} differs")
        if not saved.model_checksums:  # Format version 2 stored none.
            loss = record.initial_losses["new"]
            if abs(saved.initial_losses["new"] - loss) > 0.01 * loss:
                raise ValueError(message)


def _make_local_path_absolute(name: str) -> str:
    """Return `name` as an absolute path, unless it is a name on the Hugging Face Hub."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name
