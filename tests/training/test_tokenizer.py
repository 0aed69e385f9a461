"""Encoding and decoding with `Tokenizer`."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from peerage.data.tokenizer import Tokenizer, _split_long_words


@given(text=st.text())
def test_any_text_round_trips_without_the_eos_token(text):
    tokenizer = Tokenizer.train(["some words, some more words"], 270)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.eos_token_id not in ids


def test_a_special_token_string_is_encoded_as_ordinary_text(tmp_path):
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train(["words"], 260).to_json())
    backend.add_special_tokens(["<|endoftext|>"])
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.from_pretrained(str(tmp_path))
    ids = tokenizer.encode("a<|endoftext|>")
    assert backend.token_to_id("<|endoftext|>") not in ids
    assert tokenizer.decode(ids) == "a<|endoftext|>"


@pytest.mark.parametrize("word", ["ACGT", "01", " ", "-_", "語"])
def test_only_very_long_words_are_split_for_training(prose, word):
    ordinary_text = prose + word * (1000 // len(word)) + "a1." * 2000
    assert list(_split_long_words([ordinary_text])) == [ordinary_text]
    chunks = list(_split_long_words([word * 10_000]))
    assert "".join(chunks) == word * 10_000
    assert max(map(len, chunks)) < 1024
