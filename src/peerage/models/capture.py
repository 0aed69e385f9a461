"""The rule for which models run in a CUDA graph."""

import importlib.util
import os

import torch
from torch import nn

from peerage.layers.modules import is_unmodified
from peerage.layers.router import Router
from peerage.models.grouped_linear import has_grouped_kernel
from peerage.models.moe import MoE
from peerage.ops import get_activation_dtype
from peerage.ops.backends import get_backend
from peerage.tables import Table, get_named_tables


def find_capture_obstacle(model: nn.Module) -> str | None:
    """Return why `model` cannot be captured under the current autocast state, or None if it can."""
    if any(table.is_offloaded for table in get_named_tables(model).values()):
        return "the tables are offloaded"
    devices = {param.device for param in model.parameters()}
    if len(devices) != 1 or not _supports_graphs(*devices):
        return "the parameters are not all on one CUDA device"
    if os.environ.get("PEERAGE_CUDA_GRAPHS") == "0":
        return "PEERAGE_CUDA_GRAPHS=0"
    for name, module in model.named_modules(prefix="model"):
        if obstacle := _find_module_obstacle(module):
            return f"{name} {obstacle}"
    return None


def _supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def _find_module_obstacle(module: nn.Module) -> str | None:
    is_known = type(module).__module__.startswith(("peerage.", "torch.nn.modules."))
    if not (is_known and is_unmodified(module, type(module))):
        return "has a hook or a custom class, whose Python code a replay would skip"
    if isinstance(module, MoE) and not has_grouped_kernel(module.down, get_activation_dtype(module.down)):
        return "has no grouped matmul kernel for its device, dtype and shape"
    if isinstance(module, Table) and module.is_sharded:
        return "is sharded"
    if isinstance(module, Table | Router) and not _has_triton_kernels(module):
        return "uses the reference backend"
    return None


def _has_triton_kernels(module: Table | Router) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    from peerage.ops import triton as backend
    from peerage.ops.triton.launch import supports_device
    from peerage.ops.triton.rows import MAX_WIDTH
    from peerage.ops.triton.topk import MAX_K

    if isinstance(module, Table):
        weight, is_supported = module.weight, module.width <= MAX_WIDTH and module.weight.is_contiguous()
    else:
        weight, is_supported = module.keys, module.k <= MAX_K
    is_selected = get_backend("triton") is backend
    return is_selected and is_supported and weight.dtype != torch.float64 and supports_device(weight.device)
