"""Train a PEER layer whose tables are sharded by columns across CPU processes.

torchrun --standalone --nproc-per-node 2 examples/train_sharded.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import peerage

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (1, dist.get_world_size()))  # (replicas, shards)

# Building on the meta device means that each rank allocates only its own columns of a table.
torch.manual_seed(0)
layer = peerage.PEER(64, num_experts=16_384, activation=peerage.Tilt, device="meta")
peerage.shard(layer, mesh).to_empty(device="cpu").reset_parameters()

# DDP synchronizes the other parameters. Create the optimizer last, because the calls above replace them.
model = DistributedDataParallel(layer)
optimizer = peerage.RowAdamW(model.parameters(), lr=1e-2)

# The task is to memorize random input-output pairs, which differ on each rank.
torch.manual_seed(1 + rank)
inputs, targets = torch.randn(64, 64), torch.randn(64, 64)
losses = []
for _ in range(20):
    loss = F.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

column_count = layer.up.weight.to_local().shape[1]
print(f"rank {rank}: {column_count} of 64 columns, loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
dist.destroy_process_group()
