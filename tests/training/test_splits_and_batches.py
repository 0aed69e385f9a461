"""The train/validation split, and the training batches."""

import json

import numpy as np
import pytest

from peerage.data import splits
from peerage.data.batches import get_training_batch
from peerage.data.splits import TextDataset
from peerage.data.token_cache import prepare_corpus
from peerage.runs.presets import PRESETS


def test_duplicate_documents_are_in_the_same_split(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_VALIDATION_SIZE", 500)
    monkeypatch.setattr(splits, "_MAX_TOKENIZER_SAMPLE_SIZE", 500)
    lines = (json.dumps({"text": f"document {index % 300}"}) + "\n" for index in range(900))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    corpus = prepare_corpus(TextDataset([str(tmp_path)], "text"), PRESETS["tiny"])

    def decode_documents(tokens):
        segments = np.split(tokens.ids, np.flatnonzero(tokens.ids == corpus.tokenizer.eos_token_id))
        return [text for segment in segments if (text := corpus.tokenizer.decode(segment.tolist()))]

    train, validation = decode_documents(corpus.train), decode_documents(corpus.validation)
    assert validation
    assert not set(train) & set(validation)
    assert len(train) + 3 * len(validation) == 900
    assert corpus.validation.text_bytes == len("".join(validation))


@pytest.mark.parametrize("repeated_text", ["a", "the same line\n", "語"])
def test_100_kb_of_repetitive_text_yields_usable_splits(tmp_path, repeated_text):
    text = repeated_text * (100_000 // len(repeated_text.encode()))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    corpus = prepare_corpus(TextDataset([str(tmp_path)], "text"), PRESETS["laptop"])
    assert len(corpus.train.ids) > PRESETS["laptop"].context
    assert len(corpus.validation.ids) > 1


def test_each_token_is_a_target_once_per_epoch():
    batches = [
        get_training_batch(np.arange(97), step, batch_size=4, context=8, seed=0) for step in (1, 2, 3, 4)
    ]
    assert sorted(np.concatenate(batches[:3])[:, 1:].flat) == list(range(1, 97))
    assert not batches[3].equal(batches[0])
