"""Four processes with sharded tables, on the loopback interface, match a single process."""

import io
import sys
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from helpers import DIM, LAYERS, LAYERS_WITH_TABLES, get_output, record_backend_calls, run_ranks
from torch import nn
from torch.testing import assert_close

import peerage
from peerage.layers.settings import drop_settings

pytestmark = pytest.mark.slow

BATCH_SHAPES = [(2, 9), (1, 3), (0, 9), (3, 5)]  # Each rank's batch size and sequence length.
CASES = [(name, (2, 2), "ddp") for name in LAYERS_WITH_TABLES]
CASES += [
    ("shared", (4,), mode) for mode in ("ddp", "fsdp", "accumulate", "adamw", "freeze", "scaler", "inf norm")
]
CASES += [("peer", (2, 2), "fp32"), ("narrow", (4,), "fp32"), ("shared", (4,), "fp32")]
CASES += [("token routed", (2, 2), "ddp"), ("token routed", (4,), "accumulate")]
CASES += [("narrow", (4,), "ddp"), ("few rows", (2, 2), "accumulate"), ("few rows", (4, 1), "ddp")]


class SharedTableModel(nn.Sequential):
    def __init__(self, **options):
        first_layer = LAYERS["peer"](query_norm="batch", **options)
        super().__init__(first_layer, LAYERS["peer"](share_tables_with=first_layer, **options))

    def forward(self, x, mask, train_mem_mask=None):
        return self[1](x + self[0](x, train_mem_mask, mask=mask), train_mem_mask, mask=mask)


class NarrowModel(nn.Module):
    """A layer with five columns, so that the last of four ranks gets an empty shard."""

    def __init__(self, **options):
        super().__init__()
        self.experts = peerage.PEER(5, num_experts=900, num_experts_per_head=3, heads=2, **options)

    def forward(self, x, mask):
        return self.experts(x[..., :5], mask=mask)


class TokenRoutedModel(nn.Module):
    """Both token-routed layers. The token IDs are a function of the input."""

    def __init__(self, **options):
        super().__init__()
        self.ngram = peerage.NgramExperts(DIM, num_experts=50, **options)
        self.peer = LAYERS["peer"](query_source="both", vocab_size=4, **options)

    def forward(self, x, mask):
        token_ids = x[..., :4].argmax(dim=-1)
        return self.peer(x + self.ngram(x, token_ids, mask=mask), mask=mask, token_ids=token_ids)


MODELS = LAYERS | {"shared": SharedTableModel, "narrow": NarrowModel, "token routed": TokenRoutedModel}
MODELS["few rows"] = lambda **options: LAYERS["peer"](num_experts=16, **options)


def build_model(name, mode=None, **options):
    torch.manual_seed(0)
    return MODELS[name](dtype=torch.float32 if mode == "fp32" else torch.float64, **options)


def create_batch(seed, rank):
    """Return the input and mask of `rank`. For `rank=None`, return those of all ranks, padded."""
    generator = torch.Generator().manual_seed(seed)
    rank_batches = [
        torch.randn(*shape, DIM, generator=generator, dtype=torch.float64) for shape in BATCH_SHAPES
    ]
    if rank is not None:
        return rank_batches[rank], torch.ones(BATCH_SHAPES[rank], dtype=torch.bool)
    x = nn.utils.rnn.pad_sequence(
        [sequence for batch in rank_batches for sequence in batch], batch_first=True
    )
    return x, x[..., 0] != 0


def to_full_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def run_steps(model, wrapped_model, mode, rank=None):
    optimizer = (torch.optim.AdamW if mode == "adamw" else peerage.RowAdamW)(model.parameters())
    scaler, norms = torch.amp.GradScaler("cpu", enabled=mode == "scaler"), []
    options = {"train_mem_mask": torch.arange(1200) % 3 > 0} if mode == "freeze" else {}
    for step in range(2):
        optimizer.zero_grad(set_to_none=mode != "accumulate")
        for micro_batch in range(3 if mode == "accumulate" else 1):
            x, mask = create_batch(10 * step + micro_batch, rank)
            y = get_output(wrapped_model(x.float() if mode == "fp32" else x, mask=mask, **options))
            loss = (y * mask[..., None]).sin().sum()
            scaler.scale(loss / (len(BATCH_SHAPES) if rank is None else 1)).backward()
        scaler.unscale_(optimizer)
        norm_type = torch.inf if mode == "inf norm" else 2
        norms.append(to_full_tensor(nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type)))
        scaler.step(optimizer)
        scaler.update()
    state_dict = {name: to_full_tensor(value) for name, value in model.state_dict().items()}
    return {"norms": norms, **state_dict}, optimizer


def get_error_message(function, *args):
    try:
        function(*args)
    except RuntimeError as error:
        return str(error)
    return ""


def collect_misuse_errors(mesh):
    model = build_model("peer")
    optimizer = peerage.RowAdamW(model.parameters())
    peerage.shard(model, mesh)(create_batch(0, 0)[0]).sum().backward()
    # An operation on the state dict's tensors yields DTensors without a `PickleGuard`.
    first_rank_state = [{name: value.clone() for name, value in model.state_dict().items()}]
    dist.broadcast_object_list(first_rank_state)
    return {
        "step": get_error_message(optimizer.step),
        "save state dict": get_error_message(torch.save, model.state_dict(), io.BytesIO()),
        "save model": get_error_message(torch.save, model, io.BytesIO()),
        "load sharded": get_error_message(model.load_state_dict, *first_rank_state),
        "load unsharded": get_error_message(build_model("peer").load_state_dict, *first_rank_state),
        "assign data": get_error_message(setattr, torch.zeros(1), "data", model.up.weight.grad),
    }


def run_rank(output_directory):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        get_model_state_dict,
        get_state_dict,
        set_state_dict,
    )
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, results = dist.get_rank(), {}
    meshes = {shape: init_device_mesh("cpu", shape) for shape in ((4,), (2, 2), (4, 1))}
    for name, mesh_shape, mode in CASES:
        model = peerage.shard(build_model(name, mode), meshes[mesh_shape])
        tables = peerage.split_parameters(model)[0]
        if mode == "fsdp":
            wrapped_model = fully_shard(model, mesh=meshes[4,], ignored_params=set(tables))
        else:
            wrapped_model = nn.parallel.DistributedDataParallel(model)
        with record_backend_calls() as calls:
            results[name, mesh_shape, mode], _ = run_steps(model, wrapped_model, mode, rank)
        assert {backend for backend, _ in calls} == {"cpu" if mode == "fp32" else "reference"}
        if mode == "ddp" and name != "few rows":
            assert all(table.grad.to_local().is_factored for table in tables)

    model = peerage.shard(build_model("peer", device="meta"), meshes[4,]).to_empty(device="cpu")
    torch.manual_seed(rank)
    model.down.reset_parameters()
    results["meta"] = model.down.weight.to_local().shape, to_full_tensor(model.down.weight.detach())

    model = peerage.shard(build_model("peer"), meshes[4,])
    _, optimizer = run_steps(model, nn.parallel.DistributedDataParallel(model), "ddp", rank)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=f"{output_directory}/dcp",
    )
    model = peerage.shard(build_model("peer"), meshes[2, 2])
    optimizer = peerage.RowAdamW(model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=f"{output_directory}/dcp")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    results["dcp"] = to_full_tensor(model.up.weight.detach()), optimizer.state[model.up.weight]

    results["errors"] = collect_misuse_errors(meshes[4,])
    results["full state dict"] = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    dcp.async_save(model.state_dict(), checkpoint_id=f"{output_directory}/async").result()
    results["ForkingPickler error"] = get_error_message(ForkingPickler.dumps, model.state_dict())
    # Version 0.3.0 wrote no settings records.
    dcp.save(drop_settings(model.state_dict()), checkpoint_id=f"{output_directory}/without_settings")
    model = peerage.shard(build_model("peer"), meshes[4,])
    state = model.state_dict()
    dcp.load(
        state,
        checkpoint_id=f"{output_directory}/without_settings",
        planner=dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    model.load_state_dict(state)
    results["dcp without settings"] = to_full_tensor(model.up.weight.detach())

    torch.save(results, f"{output_directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    model = build_model("peer", "fp32")
    run_steps(model, model, "fp32")  # This caches the kernels, which each rank would otherwise compile.
    run_ranks(len(BATCH_SHAPES), __file__, output_directory)
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(len(BATCH_SHAPES))]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_sharded_training_matches_single_process(rank_results, case):
    name, _, mode = case
    model = build_model(name, mode)
    expected, _ = run_steps(model, model, mode)
    for results in rank_results:
        assert_close(results[case], expected)


def test_sharded_initialization_from_meta_device_matches_single_process(rank_results):
    table = build_model("peer").down
    torch.manual_seed(0)
    table.reset_parameters()
    assert [results["meta"][0][1] for results in rank_results] == [3, 3, 3, 1]
    assert all(results["meta"][1].equal(table.weight) for results in rank_results)


def test_distributed_checkpoint_loads_on_a_different_mesh(rank_results):
    model = build_model("peer")
    _, optimizer = run_steps(model, model, "ddp")
    for results in rank_results:
        assert_close(results["dcp"], (model.up.weight, optimizer.state[model.up.weight]))
        assert_close(results["dcp without settings"], model.up.weight)
        assert_close(results["full state dict"], model.state_dict())


def test_optimizer_created_before_sharding_raises(rank_results):
    assert all(
        "create the optimizer after peerage.shard" in results["errors"]["step"] for results in rank_results
    )


@pytest.mark.parametrize("misuse", ["save state dict", "save model", "load sharded", "load unsharded"])
def test_saving_or_loading_one_shard_as_the_full_table_raises(rank_results, misuse):
    for results in rank_results[1:]:
        assert "torch.distributed.checkpoint.save" in results["errors"][misuse]


def test_forking_pickler_accepts_a_sharded_state_dict(rank_results):
    """`dcp.async_save` with `AsyncCheckpointerType.PROCESS` uses it to send the shards to a subprocess."""
    assert [results["ForkingPickler error"] for results in rank_results] == [""] * len(BATCH_SHAPES)


def test_sharded_gradient_cannot_be_assigned_to_data(rank_results):
    assert "has no storage" in rank_results[0]["errors"]["assign data"]


if __name__ == "__main__":
    run_rank(sys.argv[1])
