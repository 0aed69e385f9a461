"""Inputs and small grafts that the Hugging Face tests share."""

import torch
import transformers

import peerage
from peerage.hf import graft

SMALL_GRAFT = {"num_experts": 1024, "num_experts_per_head": 4, "dim_key": 8}
TOKENS = torch.randint(1, 280, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [2], [5]])).long()


def add_random_graft(model, **options):
    """Add a graft with nonzero tables, which changes the logits."""
    graft(model, **SMALL_GRAFT, **options)
    for table in peerage.split_parameters(model)[0]:
        torch.nn.init.normal_(table, std=0.1)
    return model


@torch.no_grad()
def compute_logits(model):
    return model(TOKENS).logits


def build_trainer(model, output_directory, **options):
    """Return a `Trainer` that runs four steps with `RowAdamW`, and saves after every two."""
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=(peerage.RowAdamW, {"lr": 1e-2}),
    )
