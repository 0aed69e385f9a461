"""Adding experts to a transformers model, and saving and loading them without the model."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

from torch import nn

from peerage.hf.adapters import extend_peft_model, write_graft_beside_adapter
from peerage.hf.attachment import (
    attach_grafts,
    configure_generation,
    freeze_base_parameters,
    get_base_parameters,
    get_devices_and_dtypes,
    get_graft_config,
    is_grafted,
    unwrap_model,
)
from peerage.hf.construction import mark_base_name
from peerage.hf.graft_files import (
    check_base_model,
    is_graft_writer,
    map_grafts,
    restore_grafts,
    write_graft_files,
)
from peerage.hf.grafted_model import describe_grafts
from peerage.hf.hub_files import write_model_card
from peerage.hf.layer import GraftConfig, build_grafts
from peerage.hf.registry import get_grafted_class
from peerage.hf.sites import Site, find_sites
from peerage.layers.subject_experts import SubjectExperts
from peerage.layers.subject_router import SubjectRouterShape
from peerage.runs.directories import GraftDirectory
from peerage.runs.training_run import FinetuningRun, TrainingRun
from peerage.utils.devices import get_free_memory


def graft[Model: nn.Module](
    model: Model,
    num_experts: int = 262_144,
    *,
    blocks: Sequence[int] | None = None,
    modules: Sequence[str | Site] | None = None,
    layer: Literal["peer", "pkm", "ngram"] = "peer",
    heads: int = 4,
    num_experts_per_head: int = 16,
    dim_key: int = 64,
    activation: str = "tilt",
    query_norm: Literal["none", "batch"] = "none",
    query_source: Literal["hidden", "tokens", "both"] = "hidden",
    query_order: int = 2,
    orders: Sequence[int] = (1, 2, 3),
    replace: bool = False,
    freeze_base: bool = True,
    share_tables: bool = False,
) -> Model:
    """Add experts to some blocks of a transformers or peft model, in place, and record them in its config.

    The experts' output starts at zero, so unless they replace an FFN, the logits do not change.

    ```python
    model = graft(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), num_experts=65_536)
    optimizer = RowAdamW(model.parameters(), lr=1e-3)
    ```

    Args:
        model: The model to extend, which is also the result.
        num_experts: The number of experts in each new layer.
        blocks: Zero-based indices of the blocks that get experts. The default is `num_layers // 4`.
        modules: Instead of `blocks`, the module names of the FFNs. For an FFN that consists of several
            modules, give the pair of its first and last.
        layer: The kind of layer, `PEER`, `PKM` or `NgramExperts`.
        heads, num_experts_per_head, dim_key, query_norm, query_source, query_order: As on `PEER`.
        orders: As on `NgramExperts`.
        activation: The activation of "peer" and "ngram" experts, "tilt" or "gelu".
        replace: Put the experts in place of the FFNs, and not beside them.
        freeze_base: Make the model's own weights untrainable. A peft adapter's are left as they are.
        share_tables: All new layers use one set of tables.
    """
    inner_model = unwrap_model(model)
    if is_grafted(model):
        raise ValueError(f"this {type(model).__name__} already has a graft: name all its blocks in one call")
    config = GraftConfig(
        sites=tuple(find_sites(inner_model, blocks, modules)),
        dim=inner_model.config.get_text_config().hidden_size,
        layer=layer,
        num_experts=num_experts,
        heads=heads,
        num_experts_per_head=num_experts_per_head,
        dim_key=dim_key,
        activation=activation,
        query_norm=query_norm,
        query_source=query_source,
        query_order=query_order,
        orders=tuple(orders),
        replace=replace,
        freeze_base=freeze_base,
        share_tables=share_tables,
    )
    if config.reads_tokens:
        config = _add_vocabulary(config, inner_model.config)
    _add_new_grafts(model, config)
    return model


def graft_subject_experts(
    model: Any, norm_name: str, shape: SubjectRouterShape, num_experts: int, *, is_chat_model: bool
) -> SubjectExperts:
    """Add an empty `SubjectExperts` beside the final norm `norm_name`, and return it."""
    config = GraftConfig(
        sites=((norm_name, norm_name),),
        dim=model.config.get_text_config().hidden_size,
        layer="subject",
        num_experts=num_experts,
        heads=1,
        num_experts_per_head=shape.max_experts_per_subject,
        dim_key=0,
        activation="relu",
        query_norm="none",
        subjects=shape,
    )
    config = _add_vocabulary(config, model.config)
    if is_chat_model:  # Its EOS token also separates a question from the reply.
        config = dataclasses.replace(config, separator_token_ids=())
    return _add_new_grafts(model, config)[0].experts


def _add_new_grafts(model: nn.Module, config: GraftConfig) -> Any:
    devices_and_dtypes = get_devices_and_dtypes(unwrap_model(model), config)
    for device in {device for device, _ in devices_and_dtypes if device.type != "meta"}:
        meta_grafts = build_grafts(
            config, [("meta", dtype) for other, dtype in devices_and_dtypes if other == device]
        )
        required_bytes = sum(param.nbytes for param in meta_grafts.parameters())
        if required_bytes > (free_bytes := get_free_memory(device)):
            raise MemoryError(
                f"{config.num_experts:,} experts of width {config.dim} need "
                f"{required_bytes / 2**30:,.1f} GiB, and {device} has {free_bytes / 2**30:,.1f} GiB free"
            )
    _convert_model(model, config, grafts := build_grafts(config, devices_and_dtypes))
    return grafts


def save_graft(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Save only the experts, as `graft.safetensors` and `graft.json`, with a model card.

    ```python
    save_graft(model, "my-graft")
    ```

    Args:
        model: A grafted model, or a peft model around one.
        folder: The output directory. An earlier graft in it is replaced.
    """
    directory, inner_model = GraftDirectory(folder), unwrap_model(model)
    is_base_trainable = any(
        param.requires_grad for param in get_base_parameters(inner_model.base_model).values()
    )
    if is_base_trainable and not get_graft_config(model).freeze_base:
        raise ValueError(
            "save_graft would omit the base model's trainable weights: call model.save_pretrained"
        )
    if FinetuningRun(folder).exists() or (TrainingRun(folder).exists() and not directory.has_adapter()):
        raise FileExistsError(f"{directory.path}: already holds a model or a run; choose another directory")
    with directory.lock() if is_graft_writer(model) else nullcontext():
        if directory.has_adapter():
            write_graft_beside_adapter(model, directory.path, is_graft_writer(model))
        else:
            write_graft_files(model, directory)
        if is_graft_writer(model):
            write_graft_card(model, directory)


def write_graft_card(model: nn.Module, directory: GraftDirectory) -> None:
    inner_model = unwrap_model(model)
    title = f"peerage experts for a {inner_model.config.model_type} model"
    write_model_card(
        directory.path, title, describe_grafts(model), inner_model.name_or_path, library="peerage"
    )


def load_graft[Model: nn.Module](model: Model, folder: str | os.PathLike[str]) -> Model:
    """Add saved experts to the base model that they were trained on, in place. Any other base is rejected.

    On the CPU, the tables are memory-mapped. If the model already has the same kind of graft, the values
    are copied into its parameters, so an existing optimizer keeps training them.

    ```python
    model = load_graft(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), "my-graft")
    ```

    Args:
        model: The base model, or a peft model around it. It is also the result.
        folder: A directory written by `save_graft`, by `finetune`, or with a peft adapter.
    """
    directory, inner_model = GraftDirectory(folder), unwrap_model(model)
    if is_grafted(model):
        restore_grafts(inner_model, directory)
    else:
        config = check_base_model(inner_model, directory)
        _convert_model(model, config, map_grafts(inner_model, config, directory))
    return model


def _add_vocabulary(config: GraftConfig, base_config: Any) -> GraftConfig:
    text_config = base_config.get_text_config()
    if base_config.is_encoder_decoder or not getattr(text_config, "vocab_size", None):
        raise ValueError(
            "a graft that routes on tokens needs a model with one sequence of token IDs, "
            f"not model_type={base_config.model_type!r}"
        )
    eos_ids = getattr(text_config, "eos_token_id", None)
    separator_ids = (eos_ids,) if isinstance(eos_ids, int) else tuple(eos_ids or ())
    return dataclasses.replace(config, vocab_size=text_config.vocab_size, separator_token_ids=separator_ids)


def _convert_model(model: nn.Module, config: GraftConfig, grafts: nn.ModuleList) -> None:
    """Turn a model without experts into what its grafted class would have built, keeping its weights."""
    inner_model = unwrap_model(model)
    original_config = inner_model.config
    grafted_config: Any = copy.copy(original_config)  # Other models may share it.
    grafted_config.__class__ = get_grafted_class(type(original_config))
    grafted_config.graft = config.to_dict() | {"table_dtype": None}
    model_class = get_grafted_class(type(inner_model))

    attach_grafts(inner_model, config, grafts)
    inner_model.__class__ = model_class
    for module in model.modules():
        extend_peft_model(module)
        if vars(module).get("config") is original_config:
            module.config = grafted_config
    configure_generation(inner_model)
    mark_base_name(inner_model)
    if config.freeze_base:
        freeze_base_parameters(inner_model)
