"""Saved directories open through `trust_remote_code`, in a process that has not imported peerage."""

import copy
import json
import os
import subprocess
import sys

import peft
import pytest
from hf_helpers import TOKENS, add_random_graft, compute_logits
from transformers import AutoModelForCausalLM

import peerage
import peerage.hf

PROGRAM = """
import json, sys, peft, torch, transformers
tokens, adapter, *directories = sys.argv[1:]

def load(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)

errors = []
sys.modules["peerage"] = None  # This makes importing it fail, as if it were not installed.
for directory in directories:
    try:
        load(directory)
    except ImportError as error:
        errors.append(str(error))
try:
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
except Exception as error:
    errors.append(str(error))
del sys.modules["peerage"]

sums = []
for directory in directories:
    load(directory).save_pretrained(directory + "-resaved")
    sums.append(load(directory + "-resaved")(torch.tensor(json.loads(tokens))).logits.abs().sum().item())
print(json.dumps([errors, sums]))
"""


@pytest.mark.slow
def test_trust_remote_code_loads_with_peerage_and_says_to_install_it_without(
    base_directory, trained_run, tmp_path
):
    model = add_random_graft(AutoModelForCausalLM.from_pretrained(base_directory))
    model.save_pretrained(tmp_path / "graft")
    peerage.hf.export(trained_run, tmp_path / "export")
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM"))
    adapted.save_pretrained(tmp_path / "adapter")
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        json.dumps(TOKENS.tolist()),
        tmp_path / "adapter",
        tmp_path / "graft",
        tmp_path / "export",
    ]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    errors, sums = json.loads(output)
    assert ["install peerage" in error for error in errors] == [True, True, True]
    expected_logits = compute_logits(model), peerage.load(trained_run)(TOKENS)
    assert sums == pytest.approx([logits.abs().sum().item() for logits in expected_logits])
    assert [path.name for path in (tmp_path / "graft-resaved").glob("*.py")] == ["modeling_peerage.py"]
