"""Validation of the constructor arguments and inputs that all layers share."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from peerage.ops import get_activation_dtype
from peerage.utils.torch_compat import assert_on_device


def check_input_shape(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dim() == 0 or x.shape[-1] != dim:
        raise ValueError(f"x has shape {list(x.shape)}, but its last dimension must be {dim=}")


def check_input(x: Tensor, weight: Tensor) -> None:
    """Raise unless the shape, device and dtype of `x` match those of the projection `weight`."""
    check_input_shape(x, weight.shape[1])
    if weight.is_meta and not x.is_meta:  # An offloaded weight is loaded only when its own module runs.
        return
    check_device(x, weight)
    if x.dtype != weight.dtype and get_activation_dtype(x) != get_activation_dtype(weight):
        raise TypeError(f"x has dtype {x.dtype}, but the layer has {weight.dtype}: cast one, or use autocast")


def check_device(x: Tensor, weight: Tensor) -> None:
    if x.device != weight.device:
        raise ValueError(
            f"x is on device {x.device}, but the layer is on {weight.device}: move one with .to()"
        )


def to_boolean_mask[Mask: (Tensor, Tensor | None)](
    name: str, mask: Mask, shape: tuple[int, ...], device: torch.device
) -> Mask:
    """Validate `mask`, whose values are booleans or 0 and 1, and return it as a boolean tensor."""
    if mask is None:
        return mask
    if mask.shape != shape:
        raise ValueError(f"{name} has shape {list(mask.shape)}, expected {list(shape)}")
    if mask.device != device:
        raise ValueError(
            f"{name} is on device {mask.device}, but the layer is on {device}: move it with .to()"
        )
    if mask.dtype != torch.bool:
        # `bool()` would invert the meaning of an additive mask, whose values are 0 and -inf.
        assert_on_device(((mask == 0) | (mask == 1)).all(), f"{name} must contain booleans, or 0 and 1")
    return mask.bool()


def build_activation(activation: Callable[[], nn.Module], reference_tensor: Tensor) -> nn.Module:
    """Instantiate the class `activation` on the device and in the dtype of `reference_tensor`."""
    if isinstance(activation, nn.Module) or inspect.isbuiltin(activation) or not callable(activation):
        raise TypeError(f"activation must be a module class such as nn.GELU, not {activation!r}")
    return activation().to(reference_tensor.device, reference_tensor.dtype)
