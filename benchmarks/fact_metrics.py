"""Recall and forgetting of any transformers model, without the code that `finetune` reports them with."""

import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fact_sets import Fact, Statement, format_statements, format_test_statements, generate_similar_prompts
from torch import Tensor

BATCH_SIZE = 24
SPAN_COUNT, SPAN_LENGTH, AFTER_NAME_LENGTH = 16, 256, 16


class Example(NamedTuple):
    ids: list[int]
    answer_length: int


def encode_statements(tokenizer: Any, statements: Sequence[Statement]) -> list[Example]:
    texts = tokenizer([prompt + completion for _, prompt, completion in statements])["input_ids"]
    prompts = tokenizer([statement.prompt for statement in statements])["input_ids"]
    return [Example(ids, len(ids) - len(prompt)) for ids, prompt in zip(texts, prompts, strict=True)]


def compute_answer_logits(model: Any, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Return the logits that predict the answers' tokens, and those tokens. The examples are packed."""
    inputs, positions, kept_indices, labels = [], [], [], []
    for ids, answer_length in examples:
        inputs += ids[:-1]
        positions += range(len(ids) - 1)
        kept_indices += range(len(inputs) - answer_length, len(inputs))
        labels += ids[-answer_length:]
    output = model(
        input_ids=torch.tensor([inputs], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        logits_to_keep=torch.tensor(kept_indices, device=model.device),
        use_cache=False,
    )
    return output.logits[0], torch.tensor(labels, device=model.device)


@torch.no_grad()
def measure_recall(model: Any, examples: Sequence[Example]) -> float:
    """Return the fraction of `examples` for which greedy decoding gives every token of the answer."""
    correct_count = 0
    for batch in itertools.batched(examples, BATCH_SIZE):
        logits, labels = compute_answer_logits(model, batch)
        is_correct = (logits.argmax(dim=1) == labels).split([example.answer_length for example in batch])
        correct_count += sum(bool(tokens.all()) for tokens in is_correct)
    return correct_count / len(examples)


def measure_chat_recall(model: Any, tokenizer: Any, facts: Sequence[Fact]) -> float:
    """Return the fraction of the replies to untrained questions that start with the answer."""
    conversations = [
        [{"role": "user", "content": fact.relation.test_question.format(fact.subject)}] for fact in facts
    ]
    prompts = tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)
    statements = [
        Statement(fact.subject, prompt, fact.answer) for fact, prompt in zip(facts, prompts, strict=True)
    ]
    return measure_recall(model, encode_statements(tokenizer, statements))


@torch.no_grad()
def predict_next_tokens(model: Any, tokenizer: Any, prompts: Sequence[str]) -> list[int]:
    examples = [Example([*ids, 0], 1) for ids in tokenizer(prompts)["input_ids"]]
    batches = (compute_answer_logits(model, batch)[0] for batch in itertools.batched(examples, BATCH_SIZE))
    return [token for logits in batches for token in logits.argmax(dim=1).tolist()]


def cut_spans(ids: list[int], count: int, length: int) -> list[list[int]]:
    return [ids[start : start + length] for start in range(0, len(ids), len(ids) // count)[:count]]


@torch.no_grad()
def measure_loss(model: Any, examples: Sequence[Example]) -> float:
    """Return the mean loss of equally long answers, in nats per token."""
    losses = [float(F.cross_entropy(*compute_answer_logits(model, [example]))) for example in examples]
    return sum(losses) / len(losses)


class Evaluation:
    """The tests of one list of facts, with the base model's results to compare with."""

    def __init__(self, base_model: Any, tokenizer: Any, facts: list[Fact], held_out_path: Path) -> None:
        self._tokenizer = tokenizer
        self._trained = encode_statements(tokenizer, format_statements(facts, wording_count=1))
        self._untrained = encode_statements(tokenizer, format_test_statements(facts))
        self._similar_prompts = generate_similar_prompts(facts, seed=0)
        self._similar_answers = predict_next_tokens(base_model, tokenizer, self._similar_prompts)
        ids = tokenizer(held_out_path.read_text(encoding="utf-8"), verbose=False)["input_ids"]
        names = list(dict.fromkeys(fact.subject for fact in facts))
        name_ids = tokenizer([f"{name} said that" for name in names])["input_ids"]
        self._texts = {
            "forgetting": [
                Example(span, SPAN_LENGTH) for span in cut_spans(ids, SPAN_COUNT, SPAN_LENGTH + 1)
            ],
            "after a name": [
                Example(prefix + span, AFTER_NAME_LENGTH)
                for prefix, span in zip(name_ids, cut_spans(ids, len(names), AFTER_NAME_LENGTH), strict=True)
            ],
        }
        self._base_losses = {name: measure_loss(base_model, text) for name, text in self._texts.items()}

    def measure(self, model: Any) -> dict[str, float]:
        answers = predict_next_tokens(model, self._tokenizer, self._similar_prompts)
        return {
            "recall": measure_recall(model, self._untrained),
            "trained wording": measure_recall(model, self._trained),
            "similar names": sum(map(operator.eq, answers, self._similar_answers)) / len(answers),
            **{
                name: measure_loss(model, text) - self._base_losses[name]
                for name, text in self._texts.items()
            },
        }
