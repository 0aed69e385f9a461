"""Encoding conversations with a model's chat template."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from peerage.data.tokenizer import Encoding, Tokenizer

_FIRST_PRIVATE_CODE_POINT = 0xF0000


class Message(NamedTuple):
    role: str
    content: str


type Messages = Sequence[Message]


class ChatTemplate:
    """The template of `hf_tokenizer`. Only the template's own special tokens are encoded as such."""

    def __init__(self, hf_tokenizer: Any, tokenizer: Tokenizer) -> None:
        self._hf_tokenizer, self._tokenizer = hf_tokenizer, tokenizer
        added_tokens = hf_tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        texts = sorted(
            (added_tokens[token_id].content for token_id in self._special_ids), key=len, reverse=True
        )
        self._special_pattern = re.compile("|".join(map(re.escape, texts)))

    def encode_prompt(self, messages: Messages) -> Encoding:
        """Encode `messages`, and the start of the assistant's reply."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def render_empty_prompt(self) -> str:
        """Return the text that the template adds to every conversation."""
        return self.encode_prompt([Message("user", "")]).text

    def encode_reply(self, messages: Messages, reply: str) -> list[int]:
        """Encode `reply` and the special token that ends it, as they follow `encode_prompt(messages)`."""
        conversation = [*messages, Message("assistant", reply)]
        ids = self._encode(self._render(conversation, add_generation_prompt=False)).ids
        end_ids = [token_id for token_id in ids if token_id in self._special_ids][-1:]
        return self._tokenizer.encode(reply) + end_ids

    def _render(self, messages: Messages, add_generation_prompt: bool) -> list[str]:
        """Return the text in parts. Those at odd indices spell a special token inside a message."""
        characters = {character for message in messages for text in message for character in text}
        code_point = _FIRST_PRIVATE_CODE_POINT
        while (marker := chr(code_point)) in characters:
            code_point += 1
        escaped = [
            {
                key: self._special_pattern.sub(rf"{marker}\g<0>{marker}", text)
                for key, text in message._asdict().items()
            }
            for message in messages
        ]
        import jinja2

        try:
            text = self._hf_tokenizer.apply_chat_template(
                escaped, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template rejects the messages ({error})") from error
        return text.split(marker)

    def _encode(self, parts: list[str]) -> Encoding:
        result = Encoding("", [], [])
        for index, part in enumerate(parts):
            if index % 2:
                encoding = self._tokenizer.encode_with_offsets(part)
            else:
                output = self._hf_tokenizer(
                    part, add_special_tokens=False, split_special_tokens=False, return_offsets_mapping=True
                )
                encoding = Encoding(part, output["input_ids"], output["offset_mapping"])
            shift = len(result.text)
            offsets = [(start + shift, stop + shift) for start, stop in encoding.offsets]
            result = Encoding(result.text + part, result.ids + encoding.ids, result.offsets + offsets)
        return result
