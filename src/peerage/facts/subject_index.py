"""Building the lookup tables of a `SubjectRouter`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from peerage.data.tokenizer import Tokenizer
from peerage.facts.names import is_word_character
from peerage.layers.subject_router import NO_SUBJECT, SubjectRouter, SubjectRouterShape, TokenFlag, pack_key

DEFAULT_SCOPE = 64
# What may precede a name, and change its first token.
_LEADING_TEXTS = "", "of ", "of\n", "(", ' "', "*"


class SubjectIndex:
    """The content of a router, in a form that can grow. It starts as a copy of `router`, if one is given."""

    def __init__(self, tokenizer: Tokenizer, router: SubjectRouter | None) -> None:
        self._tokenizer = tokenizer
        self._children: dict[int, int] = {}
        self._subjects: dict[
            int, int
        ] = {}  # By the key of the edge at which a subject's tokens are complete.
        self.boundary_keys = {pack_key(NO_SUBJECT, 0)}  # A search needs at least one key.
        self.experts: list[list[int]] = []  # By subject.
        self._expert_properties: list[Sequence[int]] = []  # In the order of `_get_expert_buffers`.
        self.scope, self._max_subject_length = DEFAULT_SCOPE, 1
        if router is None:
            self._token_flags = _compute_token_flags(tokenizer)
            return
        self._token_flags, keys = router.token_flags, router.edge_keys.tolist()
        self._children = dict(zip(keys, router.edge_children.tolist(), strict=True))
        subjects = zip(keys, router.edge_subjects.tolist(), strict=True)
        self._subjects = {key: subject for key, subject in subjects if subject != NO_SUBJECT}
        self.boundary_keys = set(router.boundary_keys.tolist())
        self.experts = [[expert for expert in row if expert >= 0] for row in router.subject_experts.tolist()]
        self._expert_properties = torch.stack(_get_expert_buffers(router), dim=1).tolist()
        self.scope, self._max_subject_length = router.shape.scope, router.shape.max_subject_length

    def add_subject(self, name: str, observed_spellings: Iterable[Sequence[int]]) -> int:
        """Return the index of the subject `name`, which is new unless it shares a token sequence with one."""
        keys = [self._add_path(ids) for ids in (*self._list_spellings(name), *observed_spellings)]
        subject = next((self._subjects[key] for key in keys if key in self._subjects), len(self.experts))
        if subject == len(self.experts):
            self.experts.append([])
        for key in keys:
            self._subjects.setdefault(key, subject)
        return subject

    def add_expert(self, subject: int, token_id: int, limit: int, is_primed: bool) -> None:
        self.experts[subject].append(self.expert_count)
        self._expert_properties.append((token_id, limit, is_primed))

    @property
    def expert_count(self) -> int:
        return len(self._expert_properties)

    @property
    def shape(self) -> SubjectRouterShape:
        return SubjectRouterShape(
            vocab_size=len(self._token_flags),
            subject_count=len(self.experts),
            edge_count=len(self._children),
            boundary_count=len(self.boundary_keys),
            max_subject_length=self._max_subject_length,
            max_experts_per_subject=max(1, *map(len, self.experts)),
            scope=self.scope,
        )

    def copy_to(self, router: SubjectRouter) -> SubjectRouter:
        """Fill in `router`, which was built with `shape` and `expert_count`."""
        keys = sorted(self._children)
        router.token_flags.copy_(self._token_flags)
        router.edge_keys.copy_(torch.tensor(keys))
        router.edge_children.copy_(torch.tensor([self._children[key] for key in keys]))
        router.edge_subjects.copy_(torch.tensor([self._subjects.get(key, NO_SUBJECT) for key in keys]))
        router.boundary_keys.copy_(torch.tensor(sorted(self.boundary_keys)))
        router.subject_experts.copy_(
            torch.tensor([row + [-1] * (router.k - len(row)) for row in self.experts])
        )
        for index, buffer in enumerate(_get_expert_buffers(router)):
            buffer.copy_(torch.tensor([properties[index] for properties in self._expert_properties]))
        return router

    def _add_path(self, ids: Sequence[int]) -> int:
        node = 0
        for token_id in reversed(ids):
            key = pack_key(node, token_id)
            node = self._children.setdefault(key, len(self._children) + 1)
        self._max_subject_length = max(self._max_subject_length, len(ids))
        return key

    def _list_spellings(self, name: str) -> list[list[int]]:
        # In another case, a single token is likely to be an ordinary word, as "apple" is.
        other_cases = name.lower(), name[0].upper() + name[1:]
        texts = name, *(text for text in other_cases if len(self._tokenizer.encode(f" {text}")) > 1)
        return [
            self._tokenizer.encode_with_offsets(prefix + text).get_span_ids(len(prefix), len(prefix + text))
            for text in dict.fromkeys(texts)
            for prefix in _LEADING_TEXTS
        ]


def _get_expert_buffers(router: SubjectRouter) -> list[Tensor]:
    return [router.expert_tokens, router.expert_limits, router.expert_primings]


def _compute_token_flags(tokenizer: Tokenizer) -> Tensor:
    texts = tokenizer.decode_vocabulary()
    # A vocabulary lists frequent tokens first.
    ranks = defaultdict(lambda: len(texts), {text: rank for rank, text in reversed(list(enumerate(texts)))})
    flags = []
    for text in texts:
        word = text.removeprefix(" ")
        is_capitalized = word[:1].isupper()
        is_name = is_capitalized and len(word) > 1 and ranks[f" {word}"] < ranks[f" {word.lower()}"]
        flags.append(
            TokenFlag.STARTS_IN_WORD * is_word_character(text[:1])
            | TokenFlag.ENDS_IN_WORD * is_word_character(text[-1:])
            | TokenFlag.CAPITALIZED * is_capitalized
            | TokenFlag.NAME * is_name
            | TokenFlag.ENDS_SENTENCE * text.rstrip("\"')\n").endswith((".", "!", "。"))
        )
    return torch.tensor(flags, dtype=torch.uint8)
