"""Building the token cache, and recovery from a corrupt or unwritable one."""

import re
from pathlib import Path

import pytest

from peerage.data import token_cache
from peerage.data.splits import TextDataset
from peerage.data.token_cache import prepare_corpus
from peerage.runs.config import TrainConfig
from peerage.runs.training_run import TrainingRun
from peerage.utils import progress

CONFIG = TrainConfig(vocab_size=280, context=8)
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated_to_half": lambda data: data[: len(data) // 4 * 2],
    "one_byte_short": lambda data: data[:-1],
    "extended": lambda data: data + bytes(2),
    "overwritten_header": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "overwritten_body": lambda data: data[:-8] + bytes([data[-8] ^ 1]) + data[-7:],
}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PEERAGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dataset(prose, tmp_path):
    (tmp_path / "text.txt").write_text(prose[:4000], encoding="utf-8")
    return TextDataset([str(tmp_path / "text.txt")], "text")


def read_corpus(dataset):
    corpus = prepare_corpus(dataset, CONFIG)
    splits = [(split.ids.tolist(), split.text_bytes) for split in (corpus.train, corpus.validation)]
    return corpus.tokenizer.to_json(), splits


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_cache_entry_is_rebuilt(dataset, cache_directory, corruption):
    expected = read_corpus(dataset)
    for pattern in "train-*.tokens", "validation-*.tokens", "tokenizer-*.json", "train-*.sha256":
        (path,) = cache_directory.glob(pattern)
        original = path.read_bytes()
        path.write_bytes(CORRUPTIONS[corruption](original))
        assert read_corpus(dataset) == expected
        assert path.read_bytes() == original


def test_concurrent_batches_keep_their_order(dataset, cache_directory, monkeypatch):
    monkeypatch.setattr(token_cache, "_BATCH_CHARACTERS", 1)
    tokenizer = prepare_corpus(dataset, CONFIG).tokenizer
    tokens = token_cache.tokenize_dataset(dataset, tokenizer)
    expected = Path(dataset.name).read_text(encoding="utf-8").strip()
    assert tokenizer.decode(tokens.ids.tolist()) == expected
    assert tokens.text_bytes == len(expected.encode())


def test_tokenizing_prints_progress_to_a_pipe(
    cli, tiny_train_command, cache_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(progress, "_MIN_INTERVAL", 0)
    monkeypatch.setattr(progress, "_MAX_INTERVAL", 0)
    output = cli(*tiny_train_command, "--steps", 1, "--out", tmp_path / "run")
    assert re.search(r"^Tokenizing: [\d,]+ characters in \d+ s \(100%, 0 s left\)$", output, re.MULTILINE)


def test_moved_text_is_required_only_to_rebuild_an_entry(dataset, cache_directory, tmp_path):
    corpus, run = prepare_corpus(dataset, CONFIG), TrainingRun(tmp_path)
    run.write_config(CONFIG.replace(data=(dataset.name,)), dataset.fingerprint, corpus.tokenizer)
    Path(dataset.name).unlink()
    assert run.get_validation_tokens(corpus.tokenizer).ids.tolist() == corpus.validation.ids.tolist()
    (path,) = cache_directory.glob("validation-*.sha256")
    path.unlink()
    with pytest.raises(ValueError, match=r"missing or corrupt.*requires the training text.*text\.txt"):
        run.get_validation_tokens(corpus.tokenizer)


def test_an_unwritable_cache_error_names_the_environment_variable(
    run_failing_cli, tiny_train_command, tmp_path, monkeypatch
):
    def fail_home_lookup():
        raise RuntimeError("Could not determine home directory.")

    (tmp_path / "file").touch()
    monkeypatch.delenv("PEERAGE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert "set PEERAGE_CACHE" in run_failing_cli(*tiny_train_command, "--out", tmp_path / "run")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", fail_home_lookup)
    assert "set PEERAGE_CACHE" in run_failing_cli(*tiny_train_command, "--out", tmp_path / "run")
