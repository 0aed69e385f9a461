"""Train a nanoGPT-style model that has n-gram experts beside each MLP, with the recommended optimizer."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import peerage

DIM, HEAD_COUNT, BLOCK_COUNT, VOCAB_SIZE = 64, 4, 2, 256
CONTEXT, BATCH_SIZE, STEP_COUNT = 64, 8, 60


class CausalSelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(DIM, 3 * DIM, bias=False)
        self.output = nn.Linear(DIM, DIM, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.qkv(x).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return self.output(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(DIM), CausalSelfAttention()
        self.mlp_norm = nn.RMSNorm(DIM)
        self.mlp = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))
        # Each token runs three experts, which its last 1, 2 and 3 token IDs select.
        self.experts = peerage.NgramExperts(DIM, num_experts=65_536, orders=(1, 2, 3), seed=index)

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        normalized = self.mlp_norm(x)
        return x + self.mlp(normalized) + self.experts(normalized, tokens)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCAB_SIZE, DIM)
        self.position_embedding = nn.Embedding(CONTEXT, DIM)
        self.blocks = nn.ModuleList(Block(index) for index in range(BLOCK_COUNT))
        self.norm, self.head = nn.RMSNorm(DIM), nn.Linear(DIM, VOCAB_SIZE, bias=False)

    def get_output_embeddings(self) -> nn.Module:
        """`create_optimizer` calls this to find the head, which AdamW trains instead of Muon."""
        return self.head

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.token_embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, tokens)
        return self.head(self.norm(x))


def compute_loss(model: GPT, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


# The tokens are the bytes of a file that every Python installation has. Replace it with your own text.
ids = torch.tensor(list(Path(argparse.__file__).read_bytes()))
boundary = len(ids) * 9 // 10
train_windows = ids[:boundary].unfold(0, CONTEXT + 1, 1)
validation_windows = ids[boundary:].unfold(0, CONTEXT + 1, CONTEXT)

torch.manual_seed(0)
model = GPT()
# Muon trains the hidden matrices, row updates the selected experts, and AdamW everything else.
# `nn.Embedding` gives the residual stream unit scale, so the experts' output vectors need larger steps.
optimizer = peerage.create_optimizer(model, lr=4e-3, output_lr_scale=10)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=STEP_COUNT)

validation_losses = []
for step in range(1, STEP_COUNT + 1):
    loss = compute_loss(model, train_windows[torch.randint(len(train_windows), (BATCH_SIZE,))])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step == 1 or step % 20 == 0:
        with torch.no_grad():
            validation_losses.append(compute_loss(model, validation_windows).item())
        print(f"step {step}: loss {loss.item():.3f}, validation loss {validation_losses[-1]:.3f}")
