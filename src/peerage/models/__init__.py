"""A decoder-only language model, with a choice of feed-forward layer."""

from peerage.models.language_model import LanguageModel
from peerage.models.transformer import Transformer

__all__ = ["LanguageModel", "Transformer"]
