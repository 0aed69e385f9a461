"""Convert a peer-pytorch layer and its state dict, and compare the outputs. Needs peer-pytorch."""

import PEER_pytorch
import torch

import peerage

torch.manual_seed(0)
arguments = {"dim": 64, "heads": 4, "num_experts": 4096, "pre_rmsnorm": True}
original = PEER_pytorch.PEER(**arguments)

# The result shares the original tables' memory. Use copy.deepcopy on it for an independent layer.
from_module = peerage.from_peer_pytorch(original)

# A state dict does not record the constructor arguments, so pass them again.
from_state_dict = peerage.from_peer_pytorch(original.state_dict(), **arguments)

x = torch.randn(2, 16, 64)
expected = original(x)
outputs = {"module": from_module(x), "state dict": from_state_dict(x)}
for source, output in outputs.items():
    print(f"converted from the {source}: relative error {(output - expected).norm() / expected.norm():.1e}")
