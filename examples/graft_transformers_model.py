"""Add experts (a graft) to a frozen transformers model, then train, save and reload them."""

import copy
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import peerage
import peerage.hf

# A small random model avoids a download. A model from from_pretrained works the same way.
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=2
)
base_model = AutoModelForCausalLM.from_config(config)

# graft works in place. It adds experts in parallel with one FFN, and freezes all other parameters.
model = peerage.hf.graft(copy.deepcopy(base_model), num_experts=4096)

# Calibration spreads the tokens over the experts. Use a few thousand tokens of ordinary text.
peerage.hf.calibrate(model, [torch.randint(config.vocab_size, (32, 64))])

optimizer = peerage.RowAdamW(model.parameters(), lr=2e-2)
tokens = torch.randint(config.vocab_size, (4, 32))
losses = []
for _ in range(30):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

with tempfile.TemporaryDirectory() as graft_directory:
    peerage.hf.save_graft(model, graft_directory)  # Saves only the added weights.
    reloaded_model = peerage.hf.load_graft(copy.deepcopy(base_model), graft_directory)
    logit_difference = (reloaded_model(tokens).logits - model(tokens).logits).abs().max().item()

print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
print(f"maximum logit difference after reloading: {logit_difference:.1e}")
