"""Reference implementations, small layers and process launchers that many tests share."""

import itertools
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import peerage
import peerage.ops.cpu
from peerage.ops import FactoredGrad

OPS = "product_topk", "gather_dot", "gather_sum", "row_sum", "row_squares", "row_update"
DIM = 10
_SMALL = {"heads": 3, "dim_key": 7}
_EXPERTS = {"num_experts": 1200, "num_experts_per_head": 4, "pre_rmsnorm": True, **_SMALL}

LAYERS = {
    "peer": lambda **options: peerage.PEER(DIM, **_EXPERTS | options),
    "lora": lambda **options: peerage.PEERLora(DIM, **_EXPERTS | options),
    "chunked": lambda **options: peerage.ChunkedPEER(peerage.PEER(DIM, **_EXPERTS | options), 4),
    "pk": lambda **options: peerage.PK(DIM, num_keys=9, product_keys=3, final_topk=4, **_SMALL | options),
    "attention": lambda **options: peerage.PKAttention(
        DIM, num_key_values=1200, key_value_pk_topk=4, **_SMALL | options
    ),
    "pkm": lambda **options: peerage.PKM(DIM, num_values=1200, topk=4, gated=True, **_SMALL | options),
}
LAYERS_WITH_TABLES = [name for name in LAYERS if name != "pk"]


def get_output(result):
    """Return a layer's output, or PK's scores."""
    return result[0] if isinstance(result, tuple) else result


def compute_loss(layer, x, **options):
    return get_output(layer(x, **options)).sin().sum()


def to_dense(grad):
    """Return a gradient's values without densifying the gradient itself."""
    copy = grad.clone()
    return copy.materialize() if isinstance(copy, FactoredGrad) else copy


def collect_gradients(module):
    return {name: to_dense(param.grad) for name, param in module.named_parameters() if param.grad is not None}


def is_factored(module):
    tables, _ = peerage.split_parameters(module)
    return all(isinstance(table.grad, FactoredGrad) and table.grad.is_factored for table in tables)


def enable_dense_gradients(module):
    for table in module.modules():
        if isinstance(table, peerage.Table):
            table.dense_grad = True
    return module


def assert_as_accurate(actual, exact, baseline):
    """Assert that `actual` is about as close to the fp64 `exact` as PyTorch's own `baseline` is."""
    assert actual.shape == exact.shape
    if exact.numel():
        actual, exact, baseline = (tensor.detach().cpu() for tensor in (actual, exact, baseline))
        rounding_error = torch.finfo(baseline.dtype).eps * exact.abs().max()
        assert (actual - exact).abs().max() <= 4 * ((baseline - exact).abs().max() + rounding_error)


def draw_small_integers(*shape):
    """Sums of these are exact in any order, so a tiny case cannot fail by an unlucky cancellation."""
    return torch.randint(-3, 4, shape).float()


def score_all_experts(queries, keys, sizes):
    """Score every expert, by brute force: `[tokens, heads, experts]`."""
    sets = keys.expand(queries.shape[1], -1, -1).split(sizes, dim=1)
    digits = torch.tensor(list(itertools.product(*map(range, sizes))), device=keys.device)
    full_keys = torch.cat([sub_keys[:, digits[:, factor]] for factor, sub_keys in enumerate(sets)], dim=2)
    return torch.einsum("thd,hnd->thn", queries.flatten(2), full_keys)


class LargestAllocation(TorchDispatchMode):
    """Records the largest element count of any new tensor that an op returns."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_new = not any(value.alias_info for value in op._schema.returns)
        for tensor in tree_leaves(result) if is_new else []:
            if isinstance(tensor, torch.Tensor) and not isinstance(tensor, FactoredGrad):
                self.elements = max(self.elements, tensor.numel())
        return result


@contextmanager
def record_backend_calls():
    """Yield a set that receives `(backend, op)` for each op that runs, without changing the dispatch."""
    calls = set()

    def wrap(backend, op, function):
        return lambda *args: (calls.add((backend, op)), function(*args))[1]

    with pytest.MonkeyPatch.context() as patch:
        for backend in "reference", "cpu", "triton":
            if module := sys.modules.get(f"peerage.ops.{backend}"):
                for op in OPS:
                    patch.setattr(module, op, wrap(backend, op, getattr(module, op)))
        yield calls


@contextmanager
def start_ranks(count, *arguments, **options):
    """Start `count` ranks on the loopback interface, as torchrun would, and kill them after the block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *map(str, arguments)]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": str(rank)}, text=True, **options)
        for rank in range(count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run_ranks(count, *arguments):
    """Run `count` ranks to completion, and return the output of each."""
    with start_ranks(count, *arguments, stdout=subprocess.PIPE) as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * count
    return outputs
