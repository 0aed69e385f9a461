"""Replace the FFN of a transformer block with a PEER layer, and train the model with RowAdamW."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import peerage

DIM, VOCAB_SIZE = 64, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(DIM)
        self.attention = nn.MultiheadAttention(DIM, num_heads=4, batch_first=True)
        # Like a dense FFN, this maps [..., DIM] to [..., DIM]. A token runs 8 heads * 16 experts.
        self.ffn = peerage.PEER(DIM, num_experts=65_536, activation=peerage.Tilt, pre_rmsnorm=True)

    def forward(self, x: Tensor) -> Tensor:
        causal_mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        normalized = self.attention_norm(x)
        x = x + self.attention(normalized, normalized, normalized, attn_mask=causal_mask)[0]
        return x + self.ffn(x)


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(VOCAB_SIZE, DIM), Block(), nn.Linear(DIM, VOCAB_SIZE))

# RowAdamW updates only the experts that a batch selected, and applies AdamW to all other parameters.
optimizer = peerage.RowAdamW(model.parameters(), lr=3e-3)

# The task is to memorize a random target for each token.
targets = torch.randperm(VOCAB_SIZE)
losses = []
for _ in range(40):
    tokens = torch.randint(VOCAB_SIZE, (8, 32))
    loss = F.cross_entropy(model(tokens).flatten(0, 1), targets[tokens].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
