"""A model that would be built without a graft's experts is rejected."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
import yaml
from hf_helpers import SMALL_GRAFT, TOKENS, add_random_graft, compute_logits
from transformers import AutoModel, AutoModelForCausalLM

from peerage.hf import graft


@pytest.fixture
def base(base_directory):
    return AutoModelForCausalLM.from_pretrained(base_directory)


def test_original_class_rejects_a_grafted_config(build_base, model_type):
    stock_model, model = build_base(model_type), add_random_graft(build_base(model_type))
    for original_class in type(stock_model), type(stock_model.base_model):
        with pytest.raises(ValueError, match=r"would omit: .* from_config"):
            original_class(model.config)
    assert type(model)(model.config).state_dict().keys() == model.state_dict().keys()


def test_custom_task_head_builds_the_experts_through_auto_model(base):
    class Regressor(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model, self.head = AutoModel.from_config(config), torch.nn.Linear(config.hidden_size, 1)

    assert (
        Regressor(add_random_graft(base).config).model.state_dict().keys() == base.model.state_dict().keys()
    )


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_reloading_by_the_configs_name_raises_once_the_experts_have_an_effect(base, clone):
    model = graft(base, **SMALL_GRAFT)
    trained = clone(model)
    trained.model.layers[0].peerage_0.experts.up.weight.detach().normal_()
    with pytest.raises(ValueError, match="does not contain them"):
        AutoModelForCausalLM.from_pretrained(trained.config.name_or_path)
    for name in model.config.name_or_path, trained.name_or_path:
        assert compute_logits(AutoModelForCausalLM.from_pretrained(name)).equal(compute_logits(model))


def test_model_card_names_the_base_as_plain_text(base, base_directory, tmp_path):
    peft.get_peft_model(add_random_graft(base), peft.LoraConfig()).save_pretrained(tmp_path)
    metadata = yaml.safe_load((tmp_path / "README.md").read_text().split("---")[1])
    assert metadata["base_model"] == str(base_directory)


@pytest.mark.slow
def test_dpo_reference_model_equals_the_policy_or_raises(base, tmp_path):
    import datasets
    import trl

    def build_trainer(model, **options):
        dataset = datasets.Dataset.from_dict({"prompt": ["the"], "chosen": [" cat"], "rejected": [" owl"]})
        arguments = trl.DPOConfig(tmp_path / "output", report_to=[], use_cpu=True, bf16=False)
        return trl.DPOTrainer(model, args=arguments, train_dataset=dataset, **options)

    for model in (
        graft(copy.deepcopy(base), **SMALL_GRAFT, replace=True),
        trained := add_random_graft(copy.deepcopy(base)),
    ):
        with pytest.raises(ValueError, match=r"ref_model=copy.deepcopy\(model\)"):
            build_trainer(model)
    trained.save_pretrained(tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(base.name_or_path).save_pretrained(tmp_path / "saved")
    for trainer in (
        build_trainer(graft(base, **SMALL_GRAFT)),
        build_trainer(trained, ref_model=copy.deepcopy(trained)),
        build_trainer(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")),
    ):
        assert trainer.ref_model.eval()(TOKENS).logits.equal(trainer.model.eval()(TOKENS).logits)
