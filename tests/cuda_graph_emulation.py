"""CUDA graphs on the CPU: a capture records the dispatched ops, and a replay runs them on the same tensors.

As on a GPU, a replay runs none of the captured Python code, so it freezes every host value.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from peerage.models import LanguageModel, capture, grouped_linear
from peerage.ops import FactoredGrad

aten = torch.ops.aten
_INDEXING_OPS = aten.index.Tensor, aten.index_put.default, aten.index_put_.default


class CaptureError(Exception):
    pass


def is_capturable(op, args):
    if op in _INDEXING_OPS:
        return all(index is None or index.dtype != torch.bool for index in args[1])
    if op is aten.lift_fresh.default:  # `torch.tensor` copies from the host.
        return False
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)


class HostReadDetector(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "item", "__bool__", "__int__", "__float__"):
            raise CaptureError(function.__name__)
        return function(*args, **kwargs or {})


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(tensor_type, FactoredGrad) for tensor_type in types):
            return NotImplemented  # The ops on its factors are recorded instead.
        if not is_capturable(op, args):
            raise CaptureError(op)
        with torch._C.DisableTorchFunction():  # A CPU kernel may read its arguments.
            result = op(*args, **kwargs or {})
        if torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        self.replay_count += 1
        # Unlike a real capture, the recording ran the ops, so it stands for the first replay.
        for op, args, kwargs, recorded in self.calls if self.replay_count > 1 else ():
            for target, source in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
                    target.copy_(source)


def emulate_cuda_graphs(monkeypatch):
    """Make peerage capture CPU models, and return the list that each captured graph is appended to."""
    graphs, stream = [], SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture_graph(graph, **options):
        graphs.append(graph)
        with HostReadDetector(), graph:
            yield

    emulated_cuda = SimpleNamespace(
        CUDAGraph=EmulatedGraph,
        graph=capture_graph,
        Stream=lambda device: stream,
        current_stream=lambda: stream,
        stream=nullcontext,
        device=nullcontext,
    )
    monkeypatch.setattr("peerage.utils.cuda_graphs.cuda", emulated_cuda)
    monkeypatch.setattr(capture, "_supports_graphs", lambda device: True)
    monkeypatch.setattr(capture, "_has_triton_kernels", lambda module: True)
    monkeypatch.setattr(LanguageModel, "_check_tokens", lambda *args: None)  # It reads only CPU tokens.
    use_grouped_kernel(monkeypatch)
    return graphs


def use_grouped_kernel(monkeypatch):
    monkeypatch.setattr(grouped_linear, "_supports_device", lambda device: True)
