"""Two processes on the loopback interface match the gradients and updates of a single process."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import DIM, LAYERS, collect_gradients, get_output, run_ranks
from torch import nn
from torch.testing import assert_close

import peerage

pytestmark = pytest.mark.slow

CASES = [(wrapper, name, "none") for wrapper in ("ddp", "fsdp") for name in LAYERS]
CASES += [
    ("ddp", "peer", "batch"),
    ("fsdp", "peer", "batch"),
    ("compiled ddp", "peer", "none"),
    ("fsdp per table", "peer", "none"),
    ("fsdp fp32", "peer", "none"),
    ("ddp fp32", "peer", "none"),
]


def run_two_steps(model, layer, batches):
    optimizer = peerage.RowAdamW(layer.parameters())
    with torch.no_grad():
        first_output = get_output(model.eval()(batches[0, :1, :1] * 0 + 1))
    model.train()
    for x in batches:
        optimizer.zero_grad()
        y = get_output(model(x))
        y += x.mean(-1).view(*x.shape[:2], *[1] * (y.dim() - 2))
        y.sin().mean().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.01)
        optimizer.step()
    results = {
        "first output": first_output,
        **{f"{name}.grad": grad for name, grad in collect_gradients(layer).items()},
        **layer.state_dict(),
    }
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in results.items()
    }


def create_layer_and_batches(wrapper, name, query_norm):
    torch.manual_seed(0)
    dtype = torch.float32 if wrapper.endswith("fp32") else torch.float64  # Only fp32 reaches the CPU kernels.
    return LAYERS[name](query_norm=query_norm, dtype=dtype), torch.randn(2, 4, 9, DIM, dtype=dtype)


def run_rank(output_directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for wrapper, name, query_norm in CASES:
        layer, batches = create_layer_and_batches(wrapper, name, query_norm)
        if wrapper.startswith("fsdp"):
            for module in [layer.down, layer.up, layer] if wrapper == "fsdp per table" else [layer]:
                model = fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        else:
            model = nn.parallel.DistributedDataParallel(layer)
        model = torch.compile(model) if wrapper == "compiled ddp" else model
        results[wrapper, name, query_norm] = copy.deepcopy(
            run_two_steps(model, layer, batches.chunk(2, dim=1)[rank])
        )
    torch.save(results, f"{output_directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    run_ranks(2, __file__, output_directory)
    return [torch.load(output_directory / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_data_parallel_training_matches_single_process(rank_results, case):
    layer, batches = create_layer_and_batches(*case)
    expected = run_two_steps(layer, layer, batches)
    for results in rank_results:
        assert_close(results[case], expected)


if __name__ == "__main__":
    run_rank(sys.argv[1])
