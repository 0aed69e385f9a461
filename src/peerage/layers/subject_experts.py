"""Single-neuron experts that belong to the subjects of facts."""

import torch
from torch import Tensor, nn

from peerage.layers.base import Device, RoutedLayer
from peerage.layers.modules import reset_children
from peerage.layers.subject_router import SubjectRouter, SubjectRouterShape
from peerage.layers.token_windows import check_token_ids
from peerage.ops import cast


class SubjectExperts(RoutedLayer):
    """`y = Σ gate · relu(down[e] · z + bias[e]) · up[e]`, over the experts `e` of the latest subject.

    `z` is the input after RMSNorm, standardized by `center` and `scale`. The output is exactly 0 outside the
    scope of a subject. `peerage.facts` fills in the subjects and fits the experts.
    """

    router: SubjectRouter
    center: Tensor
    scale: Tensor
    # The mean input at which each expert was trained to fire. Later experts are trained not to fire there.
    anchors: Tensor
    _OUTPUT_TABLE_NAMES = ("up",)

    def __init__(
        self,
        dim: int,
        shape: SubjectRouterShape,
        *,
        num_experts: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
        table_dtype: torch.dtype | None = None,
    ) -> None:
        bias = nn.Parameter(torch.zeros(num_experts, device=device, dtype=dtype))
        super().__init__(dim, SubjectRouter(shape, num_experts, bias.device), True, bias)
        self.num_experts, self.token_context = num_experts, shape.scope + shape.max_subject_length
        self.bias, self.activation = bias, nn.ReLU()
        self.down = self._build_table("down", dim, 0.0, table_dtype, None)
        self.up = self._build_table("up", dim, 0.0, table_dtype, None)
        self.register_buffer("center", bias.new_zeros(dim))
        self.register_buffer("scale", bias.new_ones(dim))
        self.register_buffer("anchors", bias.new_zeros(num_experts, dim))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        reset_children(self)
        for tensor in self.bias, self.center, self.anchors:
            tensor.zero_()
        self.scale.fill_(1)

    def forward(self, x: Tensor, token_ids: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """The arguments are those of `NgramExperts`."""
        x, mask = self._prepare_input(x, mask)
        experts, _, gates = self.router(check_token_ids(token_ids, x), mask, length=x.shape[-2])
        return self._run_experts(x, experts, gates)

    def compute_subject_output(self, x: Tensor, subjects: Tensor) -> Tensor:
        """Return the output for `x`, `[..., dim]`, of all experts of `subjects`, `[...]`, with gate 1."""
        return self._run_experts(self._prepare_input(x, None)[0], self.router.get_experts(subjects), 1.0)

    def standardize(self, normalized_x: Tensor) -> Tensor:
        return (normalized_x - self.center) * self.scale

    def _run_experts(self, x: Tensor, experts: Tensor, gates: Tensor | float) -> Tensor:
        z = cast(self.standardize(x), x.dtype)
        activations = self.activation(self.down.dot(experts, z) + self.bias[experts])
        return self.up.sum(experts, cast(gates * activations, x.dtype))
