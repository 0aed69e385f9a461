"""Tokenizing prompts with their completions."""

from typing import NamedTuple

import numpy as np

from peerage.data.token_cache import TokenizedText
from peerage.data.tokenizer import Encoding
from peerage.facts.names import find_last_mention
from peerage.facts.records import Facts, Prompt
from peerage.facts.statements import Statement
from peerage.models.text_generation import TextGenerator


class EncodedStatement(NamedTuple):
    ids: list[int]
    target_indices: range  # Those of the completion in `ids`.
    subject_ids: tuple[int, ...]


def encode_statement(model: TextGenerator, statement: Statement) -> EncodedStatement:
    subject, location = statement.subject, statement.location or "--data"
    prompt, completion_ids = _encode_pair(model, statement.prompt, statement.completion)
    completion_ids = completion_ids if statement.completion else []
    # Without a completion, a placeholder makes the prompt's last token a position that predicts another.
    if len(ids := prompt.ids + (completion_ids or [0])) > model.max_len:
        raise ValueError(
            f"{location}: a fact about {subject!r} has {len(ids):,} tokens, "
            f"but the model's context length is {model.max_len:,}"
        )
    if (mention := find_last_mention(subject, prompt.text)) is None:
        raise ValueError(f"{location}: the subject {subject!r} does not occur in the prompt as whole words")
    return EncodedStatement(
        ids,
        range(len(prompt.ids), len(prompt.ids) + len(completion_ids)),
        tuple(prompt.get_span_ids(mention.start, mention.stop)),
    )


def tokenize_facts(model: TextGenerator, facts: Facts) -> TokenizedText:
    """Return all documents and records, each after an EOS token."""
    pairs = (_encode_pair(model, record.prompt, record.completion) for record in facts.records)
    sequences = model.tokenizer.encode_batch(facts.documents) + [prompt.ids + ids for prompt, ids in pairs]
    return TokenizedText(np.concatenate([[model.tokenizer.eos_token_id, *ids] for ids in sequences]), None)


def _encode_pair(model: TextGenerator, prompt: Prompt, completion: str) -> tuple[Encoding, list[int]]:
    if not isinstance(prompt, str):
        template = model.get_chat_template()
        return template.encode_prompt(prompt), template.encode_reply(prompt, completion)
    # The two are tokenized together, as the model would see them in a text.
    _, ids, offsets = model.tokenizer.encode_with_offsets(prompt + completion)
    if (bos_token_id := model.tokenizer.bos_token_id) is not None:
        ids, offsets = [bos_token_id, *ids], [(0, 0), *offsets]
    length = sum(start < len(prompt) for start, _ in offsets)
    return Encoding(prompt, ids[:length], offsets[:length]), ids[length:]
