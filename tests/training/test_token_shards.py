"""Token shards, and separate validation data."""

import json
import math

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from peerage.data.corpus import TrainingData, get_tokens, open_dataset
from peerage.data.options import CorpusOptions, ReaderOptions
from peerage.data.tokenizer import Tokenizer
from peerage.runs.metrics import read_metrics


@pytest.fixture(scope="module")
def backend(prose):
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train([prose[:4000]], 300).to_json())
    backend.add_special_tokens(["<|endoftext|>"])
    return backend


@pytest.fixture(scope="module")
def tokenizer_path(backend, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    backend.save(str(path))
    return path


@pytest.fixture(scope="module")
def tokenizer(tokenizer_path):
    return Tokenizer.from_file(tokenizer_path)


@pytest.fixture(scope="module")
def documents(prose):
    return prose.splitlines()[:200]


@pytest.fixture(scope="module")
def ids(backend, documents):
    return np.array(backend.encode("<|endoftext|>".join(["", *documents, ""])).ids)


def write_llmc_shard(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.array([magic, version, len(ids)] + [0] * 253, "<i4")
    path.write_bytes(header.tobytes() + ids.astype(dtype).tobytes())


def write_json_lines(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def read_ids(path, tokenizer):
    return get_tokens(open_dataset([str(path)], ReaderOptions()), tokenizer).ids


WRITERS = {
    "uint16.bin": lambda path, ids: ids.astype("<u2").tofile(path),
    "uint32.bin": lambda path, ids: ids.astype("<u4").tofile(path),
    "int64.bin": lambda path, ids: ids.astype("<i8").tofile(path),
    "llmc_gpt2.bin": write_llmc_shard,
    "llmc_llama.bin": lambda path, ids: write_llmc_shard(path, ids, 20240801, 7, "<u4"),
    "uint16.npy": lambda path, ids: np.save(path, ids.astype("<u2")),
    "row.npy": lambda path, ids: np.save(path, ids[None].astype(">i4")),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_shards_give_the_tokens_of_json_lines(tmp_path, tokenizer, documents, ids, file_name):
    for index, part in enumerate(np.split(ids, [7, 1000])):
        WRITERS[file_name](tmp_path / file_name.replace(".", f"_{index}."), part)
    actual = read_ids(tmp_path, tokenizer)[:]
    assert actual.tolist() == read_ids(write_json_lines(tmp_path / "a.jsonl", documents), tokenizer).tolist()


@given(
    lengths=st.lists(st.integers(2, 5), min_size=1, max_size=4),
    start=st.integers(-22, 22),
    stop=st.integers(-22, 22),
)
def test_a_slice_equals_that_of_the_concatenation(tmp_path_factory, tokenizer, lengths, start, stop):
    directory, expected = tmp_path_factory.mktemp("shards"), np.arange(sum(lengths))
    for index, part in enumerate(np.split(expected, np.cumsum(lengths))):
        np.save(directory / f"shard_{index}.npy", part)
    actual = read_ids(directory, tokenizer)
    assert actual[start:stop].tolist() == expected[start:stop].tolist()
    assert [actual[index] for index in range(-len(actual), len(actual))] == [*expected, *expected]


@pytest.mark.parametrize(
    ("file_name", "write", "message"),
    [
        ("a.bin", lambda path: np.array([1, 999], "<u2").tofile(path), "token id 999 is outside"),
        ("a.bin", lambda path: path.write_bytes(b"odd"), "3 bytes, which is no array of uint16"),
        ("a.bin", lambda path: np.array([20240520, 1, 9], "<i4").tofile(path), "header declares 9 tokens"),
        ("a.bin.gz", lambda path: path.write_bytes(b"data"), "decompress the file first"),
        ("a.npy", lambda path: np.save(path, [1, -1]), "token id -1 is outside"),
        ("a.npy", lambda path: np.save(path, [1.5]), "expected integers"),
        ("a.npy", lambda path: np.save(path, [{}]), "not a readable .npy array"),
        ("a.npy", lambda path: np.save(path, [1]), "at least 2 are required"),
    ],
)
def test_an_invalid_shard_error_names_the_cause(tmp_path, tokenizer, file_name, write, message):
    write(tmp_path / file_name)
    with pytest.raises(ValueError, match=f"{file_name}.*{message}"):
        read_ids(tmp_path / file_name, tokenizer)


def test_an_invalid_id_outside_the_startup_sample_raises_when_it_is_read(tmp_path, tokenizer):
    values = np.ones(1 << 20, "<u2")
    values[20_000] = 999
    values.tofile(tmp_path / "a.bin")
    ids = read_ids(tmp_path / "a.bin", tokenizer)
    with pytest.raises(ValueError, match="token id 999"):
        ids[19_999:20_001]


def test_the_last_tokens_of_shards_are_held_out(tmp_path, tokenizer):
    np.save(tmp_path / "a.npy", np.arange(200))
    for max_count, boundary in (99, 179), (5, 194):
        options = CorpusOptions(data=(str(tmp_path),), validation_fraction=0.1, validation_tokens=max_count)
        corpus = TrainingData(options).prepare_corpus(8, tokenizer)
        assert corpus.train.ids[:].tolist() == list(range(boundary))
        assert corpus.validation.ids.tolist() == list(range(boundary, 200))


def test_validation_data_is_excluded_from_training_and_truncated(tmp_path, tokenizer, documents):
    paths = (
        write_json_lines(tmp_path / "a.jsonl", documents[:150]),
        write_json_lines(tmp_path / "b.jsonl", documents[150:]),
    )
    train_ids, validation_ids = (read_ids(path, tokenizer).tolist() for path in paths)
    for max_count in 50, 10**6:
        options = CorpusOptions(
            data=(str(tmp_path),), validation_data=(str(paths[1]),), validation_tokens=max_count
        )
        corpus = TrainingData(options).prepare_corpus(8, tokenizer)
        assert corpus.train.ids.tolist() == train_ids
        assert corpus.validation.ids.tolist() == validation_ids[: max_count + 1]


def test_a_nanogpt_directory_trains_like_its_text_without_a_copy(
    cli, run_failing_cli, tmp_path, monkeypatch, tokenizer_path, documents, ids
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PEERAGE_CACHE", "cache")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "prepare.py").write_text("import tiktoken")
    boundary = np.flatnonzero(ids == ids[0])[150]
    ids[: boundary + 1].astype("<u2").tofile("shards/train.bin")
    ids[boundary:].astype("<u2").tofile("shards/val.bin")
    command = ["train", "--preset", "tiny", "--ffn", "ngram", "--steps", 2, "--device", "cpu"]
    assert "require the --tokenizer" in run_failing_cli(*command, "--data", "shards")
    command += ["--tokenizer", tokenizer_path]
    assert "cannot be mixed with text" in run_failing_cli(*command, "--data", "shards/*")
    cli(*command, "--data", "shards", "--out", "from_shards")
    actual = json.loads(cli("eval", "from_shards", "--json"))
    assert json.loads(cli("eval", "from_shards", "--json", "--data", "shards")) == actual
    cli(
        "finetune",
        "from_shards",
        "--data",
        "shards/val.bin",
        "--background",
        "shards",
        "--steps",
        1,
        "--out",
        "tuned",
    )
    assert not (tmp_path / "cache").exists()

    write_json_lines(tmp_path / "a.jsonl", documents[:150])
    validation_path = write_json_lines(tmp_path / "b.jsonl", documents[150:])
    cli(*command, "--data", "a.jsonl", "--validation-data", "b.jsonl", "--out", "from_text")
    validation_path.unlink()  # Its tokens are in the cache.
    assert json.loads(cli("eval", "from_text", "--json")) == actual
    assert math.isclose(
        read_metrics(tmp_path / "from_text" / "metrics.jsonl")[-1]["val_loss"], actual["loss"]
    )

    ids[boundary + 1 :].astype("<u2").tofile("shards/val.bin")
    assert "--validation-data" in run_failing_cli("train", "--resume", "--out", "from_shards")
