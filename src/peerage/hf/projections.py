"""Running a pretrained model's projections on `ops.linear`, which on some CPUs is twice as fast."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from peerage import ops
from peerage.layers.linear import Linear


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight.T, self.bias)


def replace_linear_classes(model: nn.Module) -> None:
    """Change the projections' classes, in a model that peerage itself loaded. The weights are unchanged."""
    faster_classes = {nn.Linear: Linear, Conv1D: _Conv1D}
    for module in model.modules():
        module.__class__ = faster_classes.get(type(module), type(module))
