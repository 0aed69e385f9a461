"""Selecting the experts of the subject that the text mentioned last."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage.layers.inputs import to_boolean_mask
from peerage.layers.router import BaseRouter, Route
from peerage.layers.token_windows import NO_TOKEN, gather_token_windows

NO_SUBJECT = -1
_PRIMED_GATE = 0.6  # It is part of the stored format.


class TokenFlag(enum.IntEnum):
    """The bits that describe a token's text. They are part of the stored format."""

    STARTS_IN_WORD = 1  # Its first character is a cased letter or a digit.
    ENDS_IN_WORD = 2
    CAPITALIZED = 4
    NAME = 8  # It is capitalized, and more frequent than its lowercase form.
    ENDS_SENTENCE = 16


@dataclass(frozen=True)
class SubjectRouterShape:
    """The sizes of a `SubjectRouter`."""

    vocab_size: int
    subject_count: int
    edge_count: int
    boundary_count: int
    max_subject_length: int  # In tokens.
    max_experts_per_subject: int
    scope: int  # The number of tokens, from a subject's last on, that select its experts.


class TokenScan(NamedTuple):
    """What `SubjectRouter.scan` finds at each token."""

    mentions: Tensor  # The longest subject that ends here, or `NO_SUBJECT`.
    continues_word: Tensor
    is_boundary: Tensor  # It is part of a name, or ends or follows a sentence, so the topic may have changed.


def pack_key[Index: (int, Tensor)](owner: Index, token_id: Index) -> Index:
    """Return one integer for the pair of a trie node or a subject, and a token ID or `NO_TOKEN`."""
    return owner * 2**32 + (token_id - NO_TOKEN)


class SubjectRouter(BaseRouter):
    """Selects all experts of the latest subject, by an exact lookup of its tokens. It has no parameters.

    A subject matches whole words only. Its scope ends after `shape.scope` tokens, at a negative ID, at
    another subject, or at a name or a new sentence that its facts do not contain. Any other token selects
    no expert.

    An expert promotes one token, and fires more readily once that token is in the text. It is therefore not
    selected after its token has followed the mention as often as it does in the facts, and its gate is lower
    if the token precedes the mention but never does in the facts.
    """

    token_flags: Tensor
    # A trie of the subjects' reversed token sequences, with root 0. It is sorted by `pack_key(node, token)`.
    edge_keys: Tensor
    edge_children: Tensor
    edge_subjects: Tensor
    boundary_keys: Tensor  # The sorted `pack_key(subject, token)` of the boundaries in each subject's facts.
    subject_experts: Tensor  # Padded with -1.
    expert_tokens: Tensor
    expert_limits: Tensor  # How often the token may follow a mention.
    expert_primings: Tensor  # Whether the token precedes a mention in the facts.

    def __init__(self, shape: SubjectRouterShape, num_experts: int, device: torch.device) -> None:
        super().__init__()
        self.shape, self.heads, self.k = shape, 1, shape.max_experts_per_subject
        self.num_experts = self.num_rows = num_experts
        for name, size, dtype in (
            ("token_flags", (shape.vocab_size,), torch.uint8),
            ("edge_keys", (shape.edge_count,), torch.int64),
            ("edge_children", (shape.edge_count,), torch.int64),
            ("edge_subjects", (shape.edge_count,), torch.int64),
            ("boundary_keys", (shape.boundary_count,), torch.int64),
            ("subject_experts", (shape.subject_count, self.k), torch.int32),
            ("expert_tokens", (num_experts,), torch.int64),
            ("expert_limits", (num_experts,), torch.int64),
            ("expert_primings", (num_experts,), torch.uint8),
        ):
            self.register_buffer(name, torch.empty(size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Remove all subjects."""
        for buffer in self.buffers():
            buffer.fill_(-1 if buffer.is_signed() else 0)

    def forward(self, token_ids: Tensor, mask: Tensor | None = None, *, length: int | None = None) -> Route:
        """Route the last `length` tokens (default: all). `mask` is `[..., length]`."""
        start = 0 if length is None else token_ids.shape[-1] - length
        mask = to_boolean_mask("mask", mask, token_ids[..., start:].shape, token_ids.device)
        if mask is not None:
            token_ids = token_ids.where(F.pad(mask, (start, 0), value=True), NO_TOKEN)
        subjects, distances = (values[..., start:] for values in self.find_subjects(token_ids))
        experts = self.get_experts(subjects)
        tokens, scope = self.expert_tokens[experts], self.shape.scope
        windows = F.pad(token_ids.long(), (scope, 0), value=NO_TOKEN).unfold(-1, scope, 1)[
            ..., start + 1 :, :
        ]
        is_same_document = (windows >= 0).flip(-1).cumprod(dim=-1).flip(-1).bool()
        windows = windows.where(is_same_document, NO_TOKEN)
        follows_mention = torch.arange(scope - 1, -1, -1, device=windows.device) < distances[..., None]
        counts = _count_occurrences(windows.where(follows_mention, NO_TOKEN), tokens)
        is_primed = (_count_occurrences(windows, tokens) > counts) & (self.expert_primings[experts] == 0)
        experts = experts.where(counts < self.expert_limits[experts], -1)
        gates = torch.where(is_primed, _PRIMED_GATE, 1.0) * (experts >= 0)
        return Route(experts, gates, gates)

    def get_experts(self, subjects: Tensor) -> Tensor:
        return self.subject_experts[subjects].long().where(subjects[..., None] != NO_SUBJECT, -1)

    def find_subjects(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the subject in whose scope each token is, or `NO_SUBJECT`, and the distance to it."""
        mentions, continues_word, is_boundary = self.scan(token_ids)
        positions = torch.arange(token_ids.shape[-1], device=token_ids.device)
        mention_positions = positions.where(mentions != NO_SUBJECT, 0).cummax(dim=-1).values
        subjects, distances = mentions.gather(-1, mention_positions), positions - mention_positions
        _, is_crossed = _search_keys(self.boundary_keys, pack_key(subjects, token_ids.long()))
        ends_scope = (token_ids < 0) | (is_boundary & ~is_crossed) | (continues_word & (distances == 1))
        has_ended = positions.where(ends_scope, 0).cummax(dim=-1).values > mention_positions
        return subjects.masked_fill(has_ended | (distances >= self.shape.scope), NO_SUBJECT), distances

    def scan(self, token_ids: Tensor) -> TokenScan:
        windows = gather_token_windows(
            token_ids, self.shape.max_subject_length + 1, token_ids.shape[-1], None
        )
        ids = torch.stack(windows)  # `ids[distance]` is the token that far before each position.
        is_in_vocabulary = (ids >= 0) & (ids < self.shape.vocab_size)
        flags = self.token_flags[ids * is_in_vocabulary] * is_in_vocabulary
        starts_in_word, ends_in_word, is_capitalized, is_name, ends_sentence = (
            flags & int(flag) != 0 for flag in TokenFlag
        )
        continues_word = starts_in_word[:-1] & ends_in_word[1:]

        nodes, mentions = torch.zeros_like(ids[0]), torch.full_like(ids[0], NO_SUBJECT)
        can_stop_early = ids.is_cpu and not torch.compiler.is_compiling()  # On a GPU, it would synchronize.
        for distance in range(self.shape.max_subject_length):
            edges, has_edge = _search_keys(self.edge_keys, pack_key(nodes, ids[distance]))
            if can_stop_early and not has_edge.any():
                break
            nodes, subjects = self.edge_children[edges].where(has_edge, -1), self.edge_subjects[edges]
            mentions = subjects.where(
                has_edge & (subjects != NO_SUBJECT) & ~continues_word[distance], mentions
            )
        # A capitalized word that takes several tokens is rare enough to be a name.
        is_rare_name = is_capitalized[1] & continues_word[0]
        return TokenScan(
            mentions, continues_word[0], is_name[0] | is_rare_name | ends_sentence[0] | ends_sentence[1]
        )

    def extra_repr(self) -> str:
        return (
            f"subjects={self.shape.subject_count}, num_experts={self.num_experts}, scope={self.shape.scope}"
        )


def _count_occurrences(windows: Tensor, token_ids: Tensor) -> Tensor:
    """Count each of `token_ids`, `[..., k]`, in its window, `[..., size]`."""
    windows = windows.sort(dim=-1).values.contiguous()
    return torch.searchsorted(windows, token_ids, right=True) - torch.searchsorted(windows, token_ids)


def _search_keys(sorted_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return an index into `sorted_keys` for each of `keys`, and whether the key is at that index."""
    indices = torch.searchsorted(sorted_keys, keys.contiguous()).clamp_max(len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == keys
