import torch
import torch.nn.functional as F
from torch.testing import assert_close

from peerage.facts import solver
from peerage.facts.solver import Objective, OutputVectors, Samples, fit_experts

EXPERT_COUNT, DIM, VOCAB_SIZE = 4, 6, 11


def test_fit_minimizes_the_loss_over_the_whole_vocabulary():
    """Expert `e` raises the logit of token `e`. At the minimum, autograd's gradient of the loss vanishes."""
    features, background_features = torch.randn(10, DIM).double(), torch.randn(30, DIM).double()
    base, background_base = (torch.randn(count, VOCAB_SIZE).double().log_softmax(dim=1) for count in (10, 30))
    is_selected = (torch.arange(10) % 2)[:, None] == torch.arange(EXPERT_COUNT) % 2
    is_label = torch.eye(10, EXPERT_COUNT, dtype=torch.bool)
    weights, margins = torch.rand(10).double() + 0.5, torch.tensor([0.0, 1, 2, 3]).double()
    objective = Objective(
        Samples(features, base[:, :EXPERT_COUNT]),
        is_selected,
        is_label,
        weights,
        margins,
        Samples(background_features, background_base[:, :EXPERT_COUNT]),
    )

    def compute_gradient_norm(down, bias):
        def add_increases(log_probabilities, increases):
            return (log_probabilities + F.pad(increases, (0, VOCAB_SIZE - EXPERT_COUNT))).log_softmax(dim=1)

        parameters = down.requires_grad_(), bias.requires_grad_()
        predicted = add_increases(base, (features @ down.T + bias) * is_selected - margins * is_label)
        targets = torch.cat([torch.eye(EXPERT_COUNT, VOCAB_SIZE), base[EXPERT_COUNT:].exp()])
        loss = -weights @ (targets * predicted).sum(dim=1)
        for is_active in torch.eye(EXPERT_COUNT):
            predicted = add_increases(background_base, (background_features @ down.T + bias) * is_active)
            loss += solver._BACKGROUND_WEIGHT * F.kl_div(
                predicted, background_base.exp(), reduction="batchmean"
            )
        loss += solver._WEIGHT_DECAY * DIM / solver._GAIN**2 * down.square().sum()
        return torch.nn.utils.get_total_norm(torch.autograd.grad(loss, parameters))

    down, bias = fit_experts(objective, 500)
    initial_norm = compute_gradient_norm(torch.zeros_like(down), torch.zeros_like(bias))
    assert compute_gradient_norm(down, bias) < 1e-3 * initial_norm


def test_output_vector_raises_its_logit_by_one_with_the_least_variance_of_the_others():
    head, background_ids = torch.randn(200, DIM) @ torch.randn(DIM, DIM) + 3, torch.randint(50, (400,))
    frequencies = (background_ids.bincount(minlength=200) / 400 + 1 / 200) / 2
    centered = head - frequencies @ head
    (vector,) = OutputVectors(head, background_ids).compute(torch.tensor([7]))
    assert_close(centered[7] @ vector, torch.tensor(1.0))
    others = vector + vector.norm() * torch.randn(100, DIM)
    others /= (others @ centered[7])[:, None]
    assert (frequencies @ (centered @ others.T).square() > frequencies @ (centered @ vector).square()).all()


def test_output_vector_barely_raises_a_similar_token_of_the_same_subject():
    head = torch.randn(1000, 128)
    head[1] = head[0] + 0.5 * torch.randn(128)
    output_vectors = OutputVectors(head, torch.arange(1000))
    (alone,), together = (output_vectors.compute(torch.arange(count)) for count in (1, 2))
    assert head[1] @ alone > 0.8
    assert_close((head[:2] - head.mean(dim=0)) @ together.T, torch.eye(2), rtol=0, atol=0.15)
