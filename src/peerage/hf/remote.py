"""The classes that the `auto_map` of a saved directory names. Saved directories import them from here."""

from transformers import AutoModelForCausalLM

from peerage.hf.modeling import PeerageConfig, PeerageForCausalLM, PeerageModel
from peerage.hf.registry import GraftedConfig

__all__ = ["AutoModelForCausalLM", "GraftedConfig", "PeerageConfig", "PeerageForCausalLM", "PeerageModel"]
