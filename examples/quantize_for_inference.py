"""Quantize a layer's tables to 8 and 4 bits, and compare their size and output with fp32."""

import copy

import torch
from torch import nn

import peerage


def count_table_bytes(model: nn.Module) -> int:
    tables, _ = peerage.split_parameters(model)
    return sum(table.nbytes for table in tables)


torch.manual_seed(0)
layer = peerage.PEER(128, num_experts=16_384).eval()
x = torch.randn(64, 128)

size_ratios, relative_errors = {}, {}
for bits in 8, 4:
    # quantize works in place, and a quantized table cannot be trained or quantized again.
    quantized = peerage.quantize(copy.deepcopy(layer), bits=bits)
    with torch.no_grad():
        expected = layer(x)
        relative_errors[bits] = float((quantized(x) - expected).norm() / expected.norm())
    size_ratios[bits] = count_table_bytes(quantized) / count_table_bytes(layer)
    print(f"int{bits}: {size_ratios[bits]:.0%} of the fp32 size, relative error {relative_errors[bits]:.1%}")
