"""The language model of a training run, as a transformers model."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    Cache,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from peerage.hf.cache import TransformersBlockCache
from peerage.hf.embeddings import find_token_ids
from peerage.hf.hub_files import build_auto_map, write_model_card
from peerage.hf.pretrained import (
    ExpertsConfigMixin,
    ExpertsModelMixin,
    declare_shared_tables,
    initialize_missing_weights,
    keep_padding_mask,
)
from peerage.layers.settings import SETTINGS_KEY
from peerage.layers.token_windows import NO_TOKEN
from peerage.models.attention import compute_rotary_embedding
from peerage.models.initialization import Embedding
from peerage.models.moe import pop_balance_loss
from peerage.models.sampling import count_left_padding
from peerage.ops.packing import PACKINGS
from peerage.runs.config import TrainConfig
from peerage.runs.model import build_transformer
from peerage.serialization.versions import FORMAT_VERSION, check_format_version, migrate_training_options
from peerage.tables import QuantizedTable, replace_tables
from peerage.tables.quantized import get_packing
from peerage.utils.options import convert_lists_to_tuples


class PeerageConfig(ExpertsConfigMixin, PreTrainedConfig):
    """`settings` holds the run's options, where their names cannot clash with those of generation."""

    model_type = "peerage"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        table_bits: int | None = None,
        separator_token_id: int = NO_TOKEN,
        **values: Any,
    ) -> None:
        self.settings, self.table_bits = settings or {}, table_bits
        self.separator_token_id = separator_token_id  # Unlike `eos_token_id`, no tool changes it.
        auto_map = build_auto_map(
            AutoConfig="PeerageConfig", AutoModel="PeerageModel", AutoModelForCausalLM="PeerageForCausalLM"
        )
        super().__init__(**{"format_version": FORMAT_VERSION} | values | {"auto_map": auto_map})

    def get_train_config(self) -> TrainConfig:
        check_format_version(Path(self.name_or_path, "config.json"), self.format_version)
        return TrainConfig(**convert_lists_to_tuples(migrate_training_options(self.settings)))

    def write_model_card(self, directory: Path) -> None:
        config = self.get_train_config()
        summary = f"It has {config.num_layers} blocks of width {config.model_size}."
        if config.ffn not in ("dense", "moe"):
            summary += f" Each {config.ffn.upper()} layer has {config.num_experts:,} experts."
        write_model_card(directory, "A language model trained with peerage", summary)


class PeeragePreTrainedModel(ExpertsModelMixin, PreTrainedModel):
    config_class = PeerageConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ("Block",)
    _skip_keys_device_placement = ("cache",)
    _keys_to_ignore_on_load_missing = (f"{SETTINGS_KEY}$",)  # config.json has the settings.
    _keys_to_ignore_on_load_unexpected = (r"^(model\.)?head\.",)  # Only the causal model has that.

    def record_table_dtype(self, dtype: torch.dtype) -> None:
        self.config.table_bits = PACKINGS[dtype].bits if dtype in PACKINGS else None

    def write_model_card(self, directory: Path) -> None:
        self.config.write_model_card(directory)

    def initialize_weights(self) -> None:
        initialize_missing_weights(self.base_model)
        super().initialize_weights()


class PeerageModel(PeeragePreTrainedModel):
    """The embeddings and the transformer, without a task head."""

    def __init__(self, config: PeerageConfig) -> None:
        super().__init__(config)
        train_config = config.get_train_config()
        dim, self.max_len, self.gradient_checkpointing = train_config.model_size, train_config.context, False
        self.embedding = Embedding(config.vocab_size, dim)
        self.positions = None if train_config.positions == "rotary" else Embedding(self.max_len, dim)
        self.transformer = build_transformer(train_config)
        # Device maps list only blocks, so the transformer's own `_extra_state` key would have no device.
        self.transformer.register_state_dict_post_hook(_drop_own_settings)
        if config.table_bits:
            packing = get_packing(config.table_bits)
            replace_tables(self.transformer, lambda table: QuantizedTable.empty_like(table, packing))
        self.post_init()
        declare_shared_tables(self)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def set_input_embeddings(self, embedding: Any) -> None:
        self.embedding = embedding

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError(
                f"attention_mask has shape {list(attention_mask.shape)}, expected [batch, length]"
            )
        x = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        mask = None if attention_mask is None else attention_mask.to(x.device) != 0
        cache = cache if cache is not None else kwargs.get("past_key_values")
        if self.gradient_checkpointing and self.training:
            cache = None
        elif cache is None and use_cache:
            cache = DynamicCache()

        token_ids = self._get_routing_ids(input_ids, x) if self.transformer.reads_tokens else None
        if position_ids is not None and mask is None and cache is None and _is_packed(position_ids):
            hidden_states = self._run_packed(x, token_ids, position_ids.expand(x.shape[:2]))
        else:
            hidden_states = self._run_blocks(x, token_ids, mask, position_ids, cache)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        return BaseModelOutputWithPast(
            last_hidden_state=hidden_states[-1],
            cache=cache,
            hidden_states=hidden_states if output_hidden_states else None,
        )

    def _get_routing_ids(self, input_ids: Tensor | None, x: Tensor) -> Tensor:
        """Return the IDs that token-routed layers read. A vector that is no token's embedding gets none."""
        if input_ids is None:
            input_ids, _ = find_token_ids(x, self.embedding, self.config.vocab_size)
        return input_ids.masked_fill(input_ids == self.config.separator_token_id, NO_TOKEN).to(x.device)

    def _run_blocks(
        self,
        x: Tensor,
        token_ids: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        cache: Cache | None,
    ) -> tuple[Tensor, ...]:
        """Return each block's input, and the normalized output of the last block."""
        start = 0 if cache is None else int(cache.get_seq_length())
        stop = start + x.shape[1]
        if stop > self.max_len:
            raise ValueError(f"{stop} tokens exceed max_position_embeddings={self.max_len}")
        if positions is None:
            positions = torch.arange(start, stop, device=x.device)
            if mask is not None and self.positions is not None:
                positions = (positions - count_left_padding(~mask)).clamp_min(0)
        if self.positions is None:
            rotary_embedding = compute_rotary_embedding(positions, self.transformer.attn_size, x.dtype)
        else:
            x, rotary_embedding = x + self.positions(positions), None

        new_token_mask = None if mask is None else mask[:, start:stop]
        x = self.transformer.prepare_embeddings(x, new_token_mask)
        hidden_states = []
        for index, block in enumerate(self.transformer.blocks):
            hidden_states.append(x)
            if self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(
                    block, x, new_token_mask, rotary_embedding, None, token_ids
                )
            else:
                block_cache = (
                    None
                    if cache is None
                    else TransformersBlockCache(cache, index, start, mask, block.attention)
                )
                x = block(x, new_token_mask, rotary_embedding, block_cache, token_ids)
        return *hidden_states, self.transformer.norm(x)

    def _run_packed(self, x: Tensor, token_ids: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        """`_run_blocks` for rows of several sequences each, which are run as one right-padded batch."""
        is_start = torch.diff(positions, prepend=positions[:, :1]) != 1
        lengths = (is_start.flatten().cumsum(dim=0) - 1).bincount()
        mask = torch.arange(int(lengths.max()), device=x.device) < lengths[:, None]
        padded_x = x.new_zeros(*mask.shape, x.shape[2]).index_put((mask,), x.flatten(0, 1))
        padded_positions = positions.new_zeros(mask.shape).masked_scatter(mask, positions)
        if token_ids is not None:
            token_ids = token_ids.new_zeros(mask.shape).masked_scatter(mask, token_ids)
        return tuple(
            states[mask].view_as(x)
            for states in self._run_blocks(padded_x, token_ids, mask, padded_positions, None)
        )


class PeerageForCausalLM(PeeragePreTrainedModel, GenerationMixin):
    create_masks_for_generate = staticmethod(keep_padding_mask)

    def __init__(self, config: PeerageConfig) -> None:
        super().__init__(config)
        self.model = PeerageModel(config)
        transformer = self.model.transformer
        # A run's checkpoint has the head under the same prefix as the other weights.
        self.model.head = transformer.backbone.build_head(transformer.model_size, config.vocab_size)
        self._balance_weight = config.get_train_config().moe_balance
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def set_output_embeddings(self, head: nn.Module) -> None:
        self.model.head = head

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache,
            **kwargs,
            return_dict=True,
        )
        logit_indices = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.model.head(outputs.last_hidden_state[:, logit_indices])
        loss, balance_loss = None, pop_balance_loss(self) if self.training else 0.0
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=self.config.vocab_size, **kwargs)
            loss = loss + self._balance_weight * balance_loss
        return CausalLMOutputWithPast(loss, logits, cache=outputs.cache, hidden_states=outputs.hidden_states)

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        """Past the context length, predict each token from the newest window, without the cache."""
        length = self.model.max_len
        if input_ids.shape[1] <= length:
            return super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        inputs = {"input_ids": input_ids, "attention_mask": kwargs.get("attention_mask")}
        window = {name: value[:, -length:] for name, value in inputs.items() if value is not None}
        return window | {"logits_to_keep": kwargs.get("logits_to_keep", 1)}


class PeerageForSequenceClassification(GenericForSequenceClassification, PeeragePreTrainedModel):
    pass


class PeerageForTokenClassification(GenericForTokenClassification, PeeragePreTrainedModel):
    pass


def _is_packed(position_ids: Tensor) -> bool:
    """As in transformers, a position that does not follow its predecessor starts a new sequence."""
    return bool((position_ids.diff() != 1).any())


def _drop_own_settings(module: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    del state_dict[prefix + SETTINGS_KEY]


AutoConfig.register(PeerageConfig.model_type, PeerageConfig)
AutoModel.register(PeerageConfig, PeerageModel)
AutoModelForCausalLM.register(PeerageConfig, PeerageForCausalLM)
AutoModelForSequenceClassification.register(PeerageConfig, PeerageForSequenceClassification)
AutoModelForTokenClassification.register(PeerageConfig, PeerageForTokenClassification)
