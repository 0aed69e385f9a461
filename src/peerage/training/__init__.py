"""The training loop, pretraining and finetuning."""
