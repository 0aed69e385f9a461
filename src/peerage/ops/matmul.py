"""A replacement for `F.linear` that avoids three slow cases of PyTorch on x86 CPUs.

- An fp32 matmul uses MKL, which does not use AVX-512 on AMD CPUs and has half the speed of oneDNN there.
- A 16-bit matmul is ten times slower than an fp32 one on a CPU without instructions for that dtype.
- A single token is computed on one thread.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage.ops import backends
from peerage.ops.hugepages import prefer_huge_pages
from peerage.ops.precision import cast, get_activation_dtype
from peerage.ops.registry import create_op_wrapper, library, register_backward
from peerage.ops.tokens import flatten_tokens, unflatten_tokens
from peerage.utils.torch_compat import is_exporting, run_onednn_linear

# Below these counts of multiply-adds and of weight elements, the custom op's overhead exceeds its gain.
_MIN_MULTIPLY_ADDS = 1 << 22
_MIN_WEIGHT_ELEMENTS = 1 << 19
MAX_MATVEC_TOKENS = 2

# From this size on, glibc allocates each output with `mmap`, and the page faults cost more than the matmul.
_MMAP_THRESHOLD_BYTES = 32 << 20


def _detect_slow_dtypes() -> list[torch.dtype]:
    capability = torch.backends.cpu.get_cpu_capability()
    if not torch.backends.mkldnn.is_available() or not capability.startswith("AVX"):
        return []
    # PyTorch dispatches a 16-bit matmul to oneDNN only on a CPU with these instructions.
    features = torch.cpu.get_capabilities()
    has_16_bit_conversion = features.get("avx_ne_convert", False)
    is_slow = {
        torch.float32: capability == "AVX512",
        torch.bfloat16: not (capability == "AVX512" or has_16_bit_conversion),
        torch.float16: not (features.get("avx512_fp16", False) or has_16_bit_conversion),
    }
    return [dtype for dtype in is_slow if is_slow[dtype]]


_SLOW_DTYPES = _detect_slow_dtypes()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    token_count = math.prod(x.shape[:-1])
    # A compiled graph must be valid for many shapes, so it does not branch on sizes.
    is_compiling = torch.compiler.is_compiling()
    is_large = (
        is_compiling
        or token_count * weight.numel() >= _MIN_MULTIPLY_ADDS
        or weight.numel() >= _MIN_WEIGHT_ELEMENTS
    )
    if is_large and x.is_cpu and weight.is_cpu and not is_exporting():
        dtype = get_activation_dtype(x)
        is_slow = dtype in _SLOW_DTYPES or (
            not is_compiling and dtype == torch.float32 and token_count <= MAX_MATVEC_TOKENS
        )
        if is_slow and dtype == get_activation_dtype(weight) and x.shape[-1] == weight.shape[1]:
            bias = None if bias is None else cast(bias, dtype)
            out = _cpu_linear(cast(flatten_tokens(x), dtype), cast(weight, dtype), bias)
            return unflatten_tokens(out, x.shape[:-1])
    return F.linear(x, weight, bias)


def _run_cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    backend = backends.get_backend("cpu")
    if 0 < len(x) <= MAX_MATVEC_TOKENS and backend.supports_call("gather_dot", weight, x):
        out = x.new_empty(len(x), len(weight))
        backend.gather_dot(out, weight, torch.arange(len(weight)).expand_as(out), x, None)
        return out if bias is None else out.add_(bias)
    if x.dtype not in _SLOW_DTYPES or x.numel() == 0 or weight.numel() == 0:
        with torch.autocast("cpu", enabled=False):
            return F.linear(x, weight, bias)
    # oneDNN copies a transposed `x` but not a transposed weight, so the smaller operand is passed as `x`.
    if bias is None and not x.is_contiguous() and x.numel() > weight.numel():
        return _run_cpu_linear(weight, x, None).T.contiguous()
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    bias = None if bias is None else bias.float().contiguous()
    weight, chunk_count = weight.float(), 4 * len(x) * len(weight) // _MMAP_THRESHOLD_BYTES * 4
    if not chunk_count or not x.is_contiguous():
        return run_onednn_linear(x.float(), weight, bias).to(x.dtype)
    out = prefer_huge_pages(x.new_empty(len(x), len(weight)))
    for out_chunk, x_chunk in zip(out.chunk(chunk_count), x.chunk(chunk_count), strict=True):
        out_chunk.copy_(run_onednn_linear(x_chunk.float(), weight, bias))
    return out


def _allocate_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _cpu_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
    return (
        _cpu_linear(grad, weight.T, None) if needs_x_grad else None,
        _cpu_linear(grad.T, x.T, None) if needs_weight_grad else None,
        grad.sum(dim=0) if needs_bias_grad else None,
    )


library.define("cpu_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
library.impl("cpu_linear", _run_cpu_linear, "CPU")
_cpu_linear = create_op_wrapper("cpu_linear")
torch.library.register_fake("peerage::cpu_linear", _allocate_output, lib=library)
register_backward("cpu_linear", _setup_context, _cpu_linear_backward)
