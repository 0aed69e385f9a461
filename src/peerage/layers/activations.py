"""Activation functions for single-neuron experts, and their names in configs."""

from collections.abc import Callable

from torch import Tensor, nn


class Tilt(nn.Module):
    """Affine activation `1 + h / 4`. Its gradient is nonzero for every input.

    With GELU, a newly initialized expert outputs almost 0 for a random half of the few tokens that are routed
    to it. With `Tilt`, it learns from all of them. The constructor takes no arguments.

    ```python
    layer = PEER(512, activation=Tilt)
    ```

    Shape:
        hidden: Any shape.
        output: The shape of `hidden`.
    """

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden * 0.25).add_(1)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"tilt": Tilt, "gelu": nn.GELU}
