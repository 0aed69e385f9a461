"""Experts for Hugging Face models, and peerage models in transformers. Importing this registers both."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("Hugging Face models need `pip install 'peerage[hf]'`", name="transformers")

from peerage.hf import peft_loading  # noqa: F401 (registers a hook)
from peerage.hf.calibration import calibrate
from peerage.hf.exporting import export
from peerage.hf.grafting import graft, load_graft, save_graft

__all__ = ["calibrate", "export", "graft", "load_graft", "save_graft"]
