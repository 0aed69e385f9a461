"""The forward hooks that call a graft, because an original block's `forward` does not."""

import copy
import threading
from typing import Any, Self

from torch import Tensor, nn

from peerage.hf.trackers import CallState, InputTracker, get_hidden_states

_registration_lock = threading.Lock()


class GraftHook:
    """Runs a graft on the input of the module `first_name`, and adds its output to that of `last_name`.

    If the graft has replaced the FFN, it is `last_name` itself. The names are relative to `parent`, and are
    resolved on every call, because peft and quantizers wrap or replace modules.
    """

    def __init__(
        self,
        parent: nn.Module,
        first_name: str,
        last_name: str,
        graft_name: str,
        tracker: InputTracker,
    ) -> None:
        self._parent, self._first_name, self._last_name, self._graft_name = (
            parent,
            first_name,
            last_name,
            graft_name,
        )
        self._tracker, self._input = tracker, CallState()
        self._hooked_first: nn.Module | None = None
        self._hooked_last: nn.Module | None = None
        self._update_hooks(parent, ())
        parent.register_forward_pre_hook(self._update_hooks)
        parent.register_forward_hook(tracker.restore_state_in_backward)

    def _update_hooks(self, parent: nn.Module, args: Any) -> None:
        first, last = parent.get_submodule(self._first_name), parent.get_submodule(self._last_name)
        if first is self._hooked_first and last is self._hooked_last:
            return
        with _registration_lock:
            if first is not last and self._mark_hook_registered(first):
                first.register_forward_pre_hook(self._record_input, with_kwargs=True)
            if self._mark_hook_registered(last):
                if self._graft_name == self._last_name:
                    last.register_forward_pre_hook(self._pass_input, with_kwargs=True)
                else:
                    last.register_forward_hook(self._add_output, with_kwargs=True)
            self._hooked_first, self._hooked_last = first, last

    def _mark_hook_registered(self, module: nn.Module) -> bool:
        """Return whether `module` still needs this object's hook. A copy of a hooked module does not."""
        owners = vars(module).setdefault("_graft_hooks", [])
        if self in owners:
            return False
        owners.append(self)
        return True

    # A module that has been wrapped or copied keeps its hooks, so each checks that it is still current.

    def _record_input(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is self._hooked_first:
            self._input.value = _get_first_argument(args, kwargs)

    def _pop_input(self, args: Any, kwargs: Any) -> Tensor:
        if self._first_name == self._last_name:
            return _get_first_argument(args, kwargs)
        x, self._input.value = self._input.value, None
        if x is None:
            raise ValueError(
                f"the FFN's last module, {self._last_name}, ran before its first, {self._first_name}"
            )
        return x

    def _pass_input(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if module is not self._hooked_last:
            return None
        if len(args) + len(kwargs) != 1:
            raise ValueError(f"replace=True needs an FFN with one argument, but {self._last_name} takes more")
        x = self._pop_input(args, kwargs)
        return (x, *self._tracker.get_graft_arguments(x)), {}

    def _add_output(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if module is not self._hooked_last:
            return None
        x, y = self._pop_input(args, kwargs), get_hidden_states(output)
        if x.shape != y.shape:
            raise ValueError(
                "a graft needs an FFN that keeps its input's shape, "
                f"but {self._last_name} maps {list(x.shape)} to {list(y.shape)}"
            )
        graft = self._parent.get_submodule(self._graft_name)
        y = y + graft(x, *self._tracker.get_graft_arguments(x)).to(y.dtype)
        return (y, *output[1:]) if isinstance(output, tuple) else y

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if id(self._parent) not in memo:  # A copy of the FFN alone, as peft makes, must not copy the block.
            return self
        memo[id(self)] = duplicate = copy.copy(self)
        duplicate.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return duplicate


def _get_first_argument(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))
