"""`SubjectRouter` and `SubjectExperts` against a token-by-token implementation of their definitions."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from peerage.layers.subject_experts import SubjectExperts
from peerage.layers.subject_router import SubjectRouterShape, TokenFlag, pack_key

VOCAB_SIZE, SCOPE, EXPERT_COUNT, DIM = 7, 9, 6, 5


class Definition:
    """Random subjects over a vocabulary that is small enough for random text to mention them often."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.flags = [sum(flag for flag in TokenFlag if rng.random() < 0.25) for _ in range(VOCAB_SIZE)]
        phrases = {tuple(rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 3))) for _ in range(6)}
        self.phrases = {phrase: index % 3 for index, phrase in enumerate(sorted(phrases))}
        self.boundaries = {(rng.randrange(3), rng.randrange(VOCAB_SIZE)) for _ in range(12)}
        self.experts = [[0, 3, 4], [1], [2, 5]]
        self.properties = [
            (rng.randrange(VOCAB_SIZE), rng.randint(1, 2), rng.random() < 0.5) for _ in range(EXPERT_COUNT)
        ]

    def build_layer(self):
        children, subjects = {}, {}
        for phrase, subject in self.phrases.items():
            node = 0
            for token in reversed(phrase):
                node = children.setdefault(key := pack_key(node, token), len(children) + 1)
            subjects[key] = subject
        keys, max_length = sorted(children), max(map(len, self.phrases))
        shape = SubjectRouterShape(VOCAB_SIZE, 3, len(keys), len(self.boundaries), max_length, 3, SCOPE)
        layer = SubjectExperts(DIM, shape, num_experts=EXPERT_COUNT, dtype=torch.float64)
        buffers = {
            "token_flags": self.flags,
            "edge_keys": keys,
            "edge_children": [children[key] for key in keys],
            "edge_subjects": [subjects.get(key, -1) for key in keys],
            "boundary_keys": sorted(pack_key(*pair) for pair in self.boundaries),
            "subject_experts": [row + [-1] * (3 - len(row)) for row in self.experts],
        }
        names = "expert_tokens", "expert_limits", "expert_primings"
        for name, values in (
            buffers | dict(zip(names, zip(*self.properties, strict=True), strict=True))
        ).items():
            getattr(layer.router, name).copy_(torch.tensor(values))
        for tensor in *layer.parameters(), layer.center, layer.scale:
            tensor.detach().normal_()
        return layer

    def has_flag(self, ids, index, flag):
        return index >= 0 and 0 <= ids[index] < VOCAB_SIZE and self.flags[ids[index]] & flag

    def continues_word(self, ids, index):
        return self.has_flag(ids, index, TokenFlag.STARTS_IN_WORD) and self.has_flag(
            ids, index - 1, TokenFlag.ENDS_IN_WORD
        )

    def compute_gates(self, ids):
        """Yield each position's gates, by expert."""
        subject = mention = None
        for index, token in enumerate(ids):
            is_boundary = (
                self.has_flag(ids, index, TokenFlag.NAME)
                or self.has_flag(ids, index, TokenFlag.ENDS_SENTENCE)
                or self.has_flag(ids, index - 1, TokenFlag.ENDS_SENTENCE)
                or (self.has_flag(ids, index - 1, TokenFlag.CAPITALIZED) and self.continues_word(ids, index))
            )
            if subject is not None and (
                token < 0
                or index - mention == SCOPE
                or (index == mention + 1 and self.continues_word(ids, index))
                or (is_boundary and (subject, token) not in self.boundaries)
            ):
                subject = None
            for start in reversed(range(index + 1)):
                if tuple(ids[start : index + 1]) in self.phrases and not self.continues_word(ids, start):
                    subject, mention = self.phrases[tuple(ids[start : index + 1])], index
            gates = {}
            for expert in [] if subject is None else self.experts[subject]:
                expert_token, limit, was_primed = self.properties[expert]
                earlier_ids = ids[max(index + 1 - SCOPE, 0) : mention + 1]
                if ids[mention + 1 : index + 1].count(expert_token) < limit:
                    document_ids = itertools.takewhile(lambda token: token >= 0, reversed(earlier_ids))
                    is_primed = expert_token in document_ids
                    gates[expert] = 0.6 if is_primed and not was_primed else 1
            yield gates


@pytest.mark.parametrize("seed", range(12))
def test_layer_matches_its_definition_on_sequences_and_on_windows(seed):
    definition = Definition(seed)
    layer, rng = definition.build_layer(), random.Random(seed)
    ids = rng.choices(range(-1, VOCAB_SIZE + 1), [1, *[8] * VOCAB_SIZE, 1], k=150)
    x = torch.randn(len(ids), DIM, dtype=torch.float64)
    z = (x / x.square().mean(dim=1, keepdim=True).sqrt() * layer.norm.weight - layer.center) * layer.scale
    expected = torch.zeros_like(x)
    for index, gates in enumerate(definition.compute_gates(ids)):
        for expert, gate in gates.items():
            activation = (layer.down.weight[expert] @ z[index] + layer.bias[expert]).relu()
            expected[index] += torch.tensor(gate).double() * activation * layer.up.weight[expert]
    assert expected.any()
    assert_close(layer(x, torch.tensor(ids)), expected)

    # A graft gives each token only its last `token_context` IDs.
    windows = torch.tensor([-1] * (layer.token_context - 1) + ids).unfold(0, layer.token_context, 1)
    assert_close(layer(x[:, None], windows)[:, 0], expected)


def test_masked_token_selects_nothing_and_ends_the_scope():
    router, ids = Definition(0).build_layer().router, torch.randint(VOCAB_SIZE, (4, 40))
    mask = torch.rand(4, 40) > 0.2
    assert_close(router(ids, mask), router(ids.where(mask, -1)))
    assert (router(ids, mask).experts[~mask] == -1).all()


@pytest.mark.slow
def test_layer_compiles_to_one_graph():
    layer, x, ids = (
        Definition(0).build_layer(),
        torch.randn(2, 30, DIM).double(),
        torch.randint(VOCAB_SIZE, (2, 30)),
    )
    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x, ids), layer(x, ids))
