"""Optimizers that update only the rows that a step has used."""

from peerage.optim.recommended import create_optimizer
from peerage.optim.row_adamw import RowAdamW

__all__ = ["RowAdamW", "create_optimizer"]
