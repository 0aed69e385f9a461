"""A wrapper around `tokenizers.Tokenizer` that adds an EOS token."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers

_MAX_TOKEN_BYTES = 32
# The pre-tokenizer keeps a run of letters, digits, whitespace or punctuation together as one word.
_LONG_WORD_LENGTH, _WORD_CHUNK_LENGTH = 1024, 256
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")
_DOCUMENT_SEPARATORS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|begin_of_text|>"),
    *("<s>", "</s>", "<bos>", "<eos>", "<|bos|>", "<|eos|>"),
}
_DECODE_CHUNK_LENGTH = 1 << 20


class Encoding(NamedTuple):
    text: str
    ids: list[int]
    offsets: list[tuple[int, int]]  # The start and the end of each token in `text`.

    def get_span_ids(self, start: int, stop: int) -> list[int]:
        """Return the tokens that overlap `text[start:stop]`."""
        tokens = zip(self.ids, self.offsets, strict=True)
        return [token_id for token_id, offsets in tokens if offsets[0] < stop and offsets[1] > start]


class Tokenizer:
    """A vocabulary with an EOS token, `eos_token_id`, which separates documents. No text encodes to it.

    By default, `eos_token_id` is a new id with no string form. A pretrained model supplies its EOS token id,
    and `bos_token_id` if it expects a BOS token before a prompt.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, eos_token_id: int | None = None, bos_token_id: int | None = None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # This encodes special-token strings as ordinary text.
        self._backend, self.bos_token_id = backend, bos_token_id
        base_vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        self.eos_token_id = base_vocab_size if eos_token_id is None else eos_token_id
        self.vocab_size = max(base_vocab_size, self.eos_token_id + 1)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Train a byte-level BPE of at most `vocab_size` tokens, which can encode any text."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size - 1,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=_MAX_TOKEN_BYTES,
            show_progress=False,
        )
        backend.train_from_iterator(_split_long_words(texts), trainer)
        return cls(backend)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        except OSError:
            raise
        except Exception as error:  # `tokenizers` raises plain `Exception`.
            raise ValueError(f"{path}: not a valid tokenizer.json ({error})") from error

    @classmethod
    def from_pretrained(cls, name_or_path: str) -> Self:
        """Load a `tokenizer.json` file, a directory that contains one, or a Hugging Face Hub tokenizer."""
        path = Path(name_or_path).expanduser()
        if path.exists() or path.suffix.lower() == ".json" or name_or_path.startswith((".", "/", "~")):
            return cls.from_file(path / "tokenizer.json" if path.is_dir() else path)
        try:
            return cls(tokenizers.Tokenizer.from_pretrained(name_or_path))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{name_or_path}: no such file, and loading it from the Hugging Face Hub failed ({reason})"
            ) from error

    def to_json(self) -> str:
        return self._backend.to_str()

    def compute_fingerprint(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def find_separator_ids(self) -> list[int]:
        """Return the ids of the special tokens that other trainers use in place of a new EOS token."""
        if self._backend.id_to_token(self.eos_token_id) is not None:
            return []
        added_tokens = self._backend.get_added_tokens_decoder()
        return [token_id for token_id, token in added_tokens.items() if token.content in _DOCUMENT_SEPARATORS]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_with_offsets(self, text: str) -> Encoding:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return Encoding(text, encoding.ids, encoding.offsets)

    def encode_prompt(self, text: str) -> list[int]:
        """Encode `text` after the BOS token, if any. Return the EOS token instead of an empty list."""
        prefix = [] if self.bos_token_id is None else [self.bos_token_id]
        return prefix + self.encode(text) or [self.eos_token_id]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode `texts` in parallel, on all CPU cores."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._backend.decode(
            [token for token in tokens if token != self.eos_token_id], skip_special_tokens=False
        )

    def decode_vocabulary(self) -> list[str]:
        """Return the text that each token adds in the middle of a text, with its leading space."""
        prefix_ids = self.encode("a")
        sequences = [[*prefix_ids, token_id] for token_id in range(self.vocab_size)]
        prefix_length = len(self.decode(prefix_ids))
        return [text[prefix_length:] for text in self._backend.decode_batch(sequences)]

    def count_text_bytes(self, ids: Any) -> int:
        """Return the UTF-8 size of the text that the array `ids` decodes to."""
        chunks = (
            ids[start : start + _DECODE_CHUNK_LENGTH] for start in range(0, len(ids), _DECODE_CHUNK_LENGTH)
        )
        return sum(len(self.decode(chunk.tolist()).encode()) for chunk in chunks)

    def create_stream_decoder(self, prompt: str) -> Callable[[int], str | None]:
        """Return a function that maps each generated token to the text that it appends to `prompt`.

        The function returns None until the last byte of a multi-byte character is decoded.
        """
        # `DecodeStream` treats a trailing U+FFFD as an incomplete character, and would repeat `prompt`.
        stream = tokenizers.decoders.DecodeStream(
            self.encode(prompt.rstrip("\ufffd")), skip_special_tokens=False
        )
        return lambda token: stream.step(self._backend, token)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._backend, self.eos_token_id, self.bos_token_id)


def _split_long_words(texts: Iterable[str]) -> Iterator[str]:
    """Split `texts` inside very long words, such as DNA. BPE training is quadratic in a word's length."""
    margin = _LONG_WORD_LENGTH // 2
    for text in texts:
        start = 0
        for position in range(margin, len(text) - margin + 1, _WORD_CHUNK_LENGTH):
            if _WORD.fullmatch(text, position - margin, position + margin):
                yield text[start:position]
                start = position
        yield text[start:]
