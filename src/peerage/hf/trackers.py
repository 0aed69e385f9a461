"""Carrying a call's attention mask and token IDs to the grafts, because an FFN is given neither.

All per-call state is thread-local, so concurrent calls of one model are independent.
"""

import inspect
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from peerage.hf.embeddings import find_token_ids
from peerage.hf.token_history import prepend_token_history, store_token_history
from peerage.layers.token_windows import NO_TOKEN

_UNKNOWN_POSITION = -1


class CallState(threading.local):
    """One value for each thread. Copies and pickles start empty."""

    value: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class InputTracker:
    """Records what the grafts need of the arguments of a model's backbone."""

    def __init__(self, model: Any) -> None:
        self._state = CallState()
        # OPT's task models call the decoder directly.
        self._backbone = model.base_model.decoder if model.config.model_type == "opt" else model.base_model
        self._argument_names = list(inspect.signature(self._backbone.forward).parameters)
        self._backbone.register_forward_pre_hook(self._record_state, with_kwargs=True)

    def get_graft_arguments(self, x: Tensor) -> tuple[Tensor | None, ...]:
        """Return the arguments of `Graft.forward` that follow `x`."""
        raise NotImplementedError

    def restore_state_in_backward(self, block: nn.Module, args: Any, output: Any) -> None:
        """A forward hook. Checkpointing recomputes the block after later calls, or on another thread."""
        hidden_states, state = get_hidden_states(output), self._state.value
        if (
            isinstance(hidden_states, Tensor)
            and hidden_states.requires_grad
            and not torch.compiler.is_compiling()
        ):
            hidden_states.register_hook(lambda grad: setattr(self._state, "value", state))

    def _compute_state(self, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _record_state(self, backbone: nn.Module, args: Any, kwargs: Any) -> None:
        self._state.value = self._compute_state(dict(zip(self._argument_names, args, strict=False)) | kwargs)


class AttentionMaskTracker(InputTracker):
    """Tracks the 2-D attention mask, for grafts that route on the hidden state."""

    def get_graft_arguments(self, x: Tensor) -> tuple[Tensor | None]:
        """Return the mask of the tokens in `x`, which are the newest. Some models flatten their batch."""
        mask, token_count = self._state.value, x.shape[:-1].numel()
        if mask is None or not len(mask) or token_count % len(mask):
            return (None,)
        length = token_count // len(mask)
        if length > mask.shape[1] or 1 == length < mask.shape[1]:  # A decoded token is never padding.
            return (None,)
        return (mask[:, mask.shape[1] - length :].reshape(x.shape[:-1]).to(x.device),)

    def _compute_state(self, arguments: dict[str, Any]) -> Tensor | None:
        mask = arguments.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None


class _TokenState(NamedTuple):
    mask: Tensor | None  # [batch, length]
    windows: Tensor  # [batch, length, window_size]
    history: Tensor  # [batch, cached + length, 2]: each token's ID and position.
    cache: Cache | None


class TokenTracker(InputTracker):
    """Tracks each token's window of the last `window_size` IDs, for grafts that route on tokens.

    A window has `NO_TOKEN` at padding, at `separator_ids`, and at the tokens of another packed sequence.
    """

    def __init__(self, model: Any, window_size: int, separator_ids: Sequence[int]) -> None:
        super().__init__(model)
        self._window_size, self._separator_ids = window_size, separator_ids
        self._backbone.register_forward_hook(self._finish_call, always_call=True)

    def get_graft_arguments(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        if self._state.value is None:
            raise RuntimeError(
                "this graft routes on tokens, so its block runs only inside a call of the "
                f"{type(self._backbone).__name__}, which provides their IDs"
            )
        mask, windows, *_ = self._state.value
        shape, (batch_size, length, _) = x.shape[:-1], windows.shape
        if shape not in ((batch_size, length), (batch_size * length,)):
            raise ValueError(
                f"this graft routes on tokens, but its input has shape {list(x.shape)} "
                f"for input_ids of shape {[batch_size, length]}"
            )
        windows = windows.reshape(*shape, self._window_size).to(x.device)
        return None if mask is None else mask.reshape(shape).to(x.device), windows

    def _compute_state(self, arguments: dict[str, Any]) -> _TokenState | None:
        ids, is_ambiguous = arguments.get("input_ids"), None
        if ids is None:
            if (embeddings := arguments.get("inputs_embeds")) is None:
                return None  # The backbone raises.
            vocab_size = self._backbone.config.get_text_config().vocab_size
            ids, is_ambiguous = find_token_ids(embeddings, self._backbone.get_input_embeddings(), vocab_size)
        cache = arguments.get("cache")
        cache = arguments.get("past_key_values") if cache is None else cache
        ids = ids.reshape(-1, ids.shape[-1]).long()
        positions = _get_positions(arguments.get("position_ids"), ids)
        history = prepend_token_history(cache, torch.stack([ids, positions], dim=2))
        full_mask = _get_padding_mask(arguments.get("attention_mask"), history)
        start = history.shape[1] - ids.shape[1]
        mask = None if full_mask is None else full_mask[:, start:]
        if is_ambiguous is not None:
            _check_recovered_ids(ids, is_ambiguous, mask)
        return _TokenState(mask, self._compute_windows(history, full_mask, start), history, cache)

    def _compute_windows(self, history: Tensor, mask: Tensor | None, start: int) -> Tensor:
        """Return the windows of the tokens from index `start` on, each with the oldest ID first."""
        first = start - (self._window_size - 1)
        ids, positions = history[:, max(first, 0) :].unbind(dim=2)
        if mask is not None:
            ids = ids.where(mask[:, max(first, 0) :], NO_TOKEN)
        for separator_id in self._separator_ids:
            ids = ids.masked_fill(ids == separator_id, NO_TOKEN)
        ids, positions = (
            F.pad(values, (max(-first, 0), 0), value=fill_value).unfold(1, self._window_size, 1)
            for values, fill_value in ((ids, NO_TOKEN), (positions, _UNKNOWN_POSITION))
        )
        # As in transformers, a position that does not follow its predecessor starts a new sequence.
        is_known = positions != _UNKNOWN_POSITION
        offsets = torch.arange(1 - self._window_size, 1, device=positions.device)
        is_other_sequence = (positions != positions[..., -1:] + offsets) & is_known & is_known[..., -1:]
        return ids.masked_fill(is_other_sequence, NO_TOKEN)

    def _finish_call(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if output is not None:  # Otherwise the call raised.
            outputs = output if isinstance(output, tuple) else output.to_tuple()
            self.restore_state_in_backward(backbone, args, outputs)
            state = self._state.value
            # The backbone may have created the cache, or may not return the one that it was given.
            cache = next((value for value in outputs if isinstance(value, Cache)), state.cache)
            if cache is not None:
                store_token_history(cache, state.history)
        if not torch.compiler.is_compiling():  # A compiled call registers no hook that would restore it.
            self._state.value = None


def get_hidden_states(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _get_positions(position_ids: Tensor | None, ids: Tensor) -> Tensor:
    if position_ids is None:
        return torch.full_like(ids, _UNKNOWN_POSITION)
    # Multimodal rotary embeddings have several positions for each token, of which the first is sequential.
    return (position_ids[0] if position_ids.dim() == 3 else position_ids).to(ids).expand_as(ids)


def _get_padding_mask(attention_mask: Any, history: Tensor) -> Tensor | None:
    if attention_mask is None:
        return None
    batch_size, length, _ = history.shape
    if (
        not isinstance(attention_mask, Tensor)
        or attention_mask.dim() != 2
        or attention_mask.shape[1] < length
    ):
        actual = list(attention_mask.shape) if isinstance(attention_mask, Tensor) else type(attention_mask)
        raise ValueError(
            f"this graft routes on tokens, so attention_mask must have shape {[batch_size, length]}, "
            f"not {actual}: separate packed sequences with position_ids"
        )
    return attention_mask[:, :length].to(history.device) != 0  # A static cache's mask may be longer.


def _check_recovered_ids(ids: Tensor, is_ambiguous: Tensor, mask: Tensor | None) -> None:
    """Raise unless each row of `inputs_embeds` is a soft prompt, which may be empty, followed by tokens."""
    mask = torch.ones_like(is_ambiguous) if mask is None else mask
    follows_token = ((ids != NO_TOKEN) & mask).cumsum(dim=1) > 0
    is_soft_prompt = ~follows_token & follows_token[:, -1:]
    if (is_unknown := mask & (is_ambiguous | (ids == NO_TOKEN) & ~is_soft_prompt)).any():
        raise ValueError(
            f"this graft routes on tokens, but inputs_embeds{is_unknown.nonzero()[0].tolist()} is not the "
            "embedding of exactly one token: pass input_ids"
        )
