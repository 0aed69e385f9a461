"""`offload_tables` on an emulated accelerator. `test_gpu.py` has the tests for a real one."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from capture_helpers import create_job
from device_emulation import DEVICE, emulate_device
from helpers import DIM, LAYERS, LAYERS_WITH_TABLES, collect_gradients, compute_loss, is_factored
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import prune
from torch.testing import assert_close

import peerage
from peerage.models import capture
from peerage.runs.checkpoint import restore_checkpoint, save_checkpoint
from peerage.tables import get_named_tables
from peerage.training import budget, pretraining


@pytest.fixture
def device_mode():
    with emulate_device() as mode:
        yield mode


def get_host_state(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_only_tables_are_on_host(model):
    tables, others = peerage.split_parameters(model)
    assert {table.device.type for table in tables} == {"cpu"}
    assert {param.device for param in others} == {DEVICE}


def run_training_steps(layer, x, step_count=2):
    optimizer = peerage.create_optimizer(layer, muon=False)  # Muon's bf16 amplifies rounding errors.
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(layer, x, mask=x[..., 0] > -1).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.01)
        optimizer.step()


def test_emulated_device_rejects_a_table_on_another_device(device_mode):
    rows, x = torch.zeros(2, 3, dtype=torch.int64, device=DEVICE), torch.ones(2, DIM, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        peerage.Table(5, DIM).dot(rows, x)


@pytest.mark.parametrize("name", LAYERS_WITH_TABLES)
def test_training_matches_training_on_one_device(name):
    expected, x = LAYERS[name](), torch.randn(2, 5, DIM)
    actual = peerage.offload_tables(copy.deepcopy(expected))
    run_training_steps(expected, x)
    with emulate_device():
        run_training_steps(actual.to(DEVICE), x.to(DEVICE))
        assert_only_tables_are_on_host(actual)
        assert is_factored(actual)
        assert_close(get_host_state(actual), expected.state_dict())


@pytest.mark.parametrize("num_experts", [100, 10_000])
def test_step_transfers_only_indices_and_activations(device_mode, num_experts):
    layer = peerage.offload_tables(LAYERS["peer"](num_experts=num_experts)).to(DEVICE)
    x = torch.randn(7, DIM, device=DEVICE)
    device_mode.transferred_bytes = 0
    run_training_steps(layer, x, 1)
    pair_count = 7 * 3 * 4
    # Each table receives the indices, and exchanges one value per pair and one vector per token in each pass.
    table_bytes = 8 * pair_count + 2 * 4 * (pair_count + x.numel())
    clipping_bytes = 3 * 4  # Two norms and one coefficient.
    assert device_mode.transferred_bytes == 2 * table_bytes + clipping_bytes


def test_train_mem_mask_freezes_rows(device_mode):
    layer, is_trainable = peerage.offload_tables(LAYERS["peer"]()).to(DEVICE), torch.arange(1200) % 2 == 0
    compute_loss(layer, torch.randn(9, DIM, device=DEVICE), train_mem_mask=is_trainable.to(DEVICE)).backward()
    has_gradient = collect_gradients(layer)["up.weight"].any(dim=1)
    assert has_gradient[is_trainable].any()
    assert not has_gradient[~is_trainable].any()


def test_conversions_cast_tables_without_moving_them(device_mode):
    layer = peerage.offload_tables(LAYERS["peer"]())
    for model in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer:
        weight, expected = model.up.weight, model.up.weight.detach().bfloat16()
        assert_only_tables_are_on_host(model.to(DEVICE, torch.bfloat16))
        assert model.up.weight is weight
        assert_close(weight.detach(), expected, rtol=0, atol=0)
    assert layer(torch.ones(2, DIM, device=DEVICE, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert_only_tables_are_on_host(peerage.offload_tables(layer.to("meta")).to_empty(device=DEVICE))
    assert (1200, DIM) not in device_mode.shapes


def test_shared_tables_move_from_the_device_and_stay_shared(device_mode):
    first = LAYERS["peer"]()
    expected = first.up.weight.detach().clone()
    model = nn.Sequential(first, LAYERS["peer"](share_tables_with=first)).to(DEVICE)
    peerage.offload_tables(model).append(LAYERS["peer"](share_tables_with=first, device=DEVICE))
    assert_only_tables_are_on_host(model)
    assert model[0].up is model[1].up is model[2].up
    assert_close(first.up.weight.detach(), expected)


@pytest.mark.parametrize("quantize_first", [False, True])
def test_quantized_tables_stay_on_the_host(device_mode, quantize_first):
    layer, x = LAYERS["peer"](), torch.randn(4, DIM)
    expected = peerage.quantize(copy.deepcopy(layer), 4)(x)
    peerage.quantize(layer if quantize_first else peerage.offload_tables(layer), 4)
    (peerage.offload_tables(layer) if quantize_first else layer).to(DEVICE)
    assert_only_tables_are_on_host(layer)
    assert_close(layer(x.to(DEVICE)).cpu(), expected)


def test_state_dict_loads_from_the_device(device_mode):
    source, x = LAYERS["peer"]().to(DEVICE), torch.randn(4, DIM, device=DEVICE)
    layer = peerage.offload_tables(LAYERS["peer"]()).to(DEVICE)
    layer.load_state_dict(source.state_dict())
    assert_close(layer(x).cpu(), source(x).cpu())
    layer.load_state_dict(source.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="offload_tables again"):
        layer(x)
    assert_close(peerage.offload_tables(layer)(x).cpu(), source(x).cpu())


def test_autocast_gives_the_results_of_a_plain_table():
    plain, x = LAYERS["peer"](), torch.randn(4, DIM)
    offloaded = peerage.offload_tables(copy.deepcopy(plain))
    for layer in plain, offloaded:
        with torch.autocast("cpu", torch.bfloat16):
            compute_loss(layer, x).backward()
    assert_close(collect_gradients(offloaded), collect_gradients(plain), rtol=0, atol=0)


@pytest.mark.slow
def test_offloaded_layer_compiles_to_one_graph():
    eager, x = LAYERS["peer"](), torch.randn(4, DIM)
    compiled = peerage.offload_tables(copy.deepcopy(eager))
    compiled.compile(fullgraph=True, backend="aot_eager")
    for layer in eager, compiled:
        compute_loss(layer, x).backward()
    assert is_factored(compiled)
    assert_close(collect_gradients(compiled), collect_gradients(eager))


@pytest.mark.parametrize("name", ["ngram", "peer"])
def test_training_job_resumes_with_and_without_offloading(name, tmp_path):
    path = tmp_path / "checkpoint"
    expected, resumed = (create_job(name, "cpu", optimizer="adamw") for _ in range(2))
    expected.run_step(1)
    save_checkpoint(path, expected.model, expected.optimizer, 1)
    with emulate_device() as device_mode:
        offloaded = create_job(name, str(DEVICE), optimizer="adamw", offload_tables=True)
        restore_checkpoint(path, offloaded.model, offloaded.optimizer)
        result = offloaded.run_step(2).cpu()
        save_checkpoint(path, offloaded.model, offloaded.optimizer, 2)
    assert (256, 16) not in device_mode.shapes
    assert_close(result, expected.run_step(2))
    restore_checkpoint(path, resumed.model, resumed.optimizer)
    assert_close(resumed.run_step(3), expected.run_step(3))


def test_offloaded_model_runs_eagerly():
    model = peerage.offload_tables(LAYERS["peer"]())
    assert capture.find_capture_obstacle(model) == "the tables are offloaded"


def test_memory_check_counts_offloaded_tables_on_the_host(monkeypatch):
    config = create_job("ngram", "cpu").config.replace(num_experts=2**26)
    free_bytes = {"cuda": 2**30, "cpu": 2**40}
    monkeypatch.setattr(budget, "get_free_memory", lambda device: free_bytes[device.type])
    with pytest.raises(MemoryError, match=r"cuda has .* --offload-tables"):
        budget.check_model_fits(config, 40, torch.device("cuda"))
    budget.check_model_fits(config.replace(offload_tables=True), 40, torch.device("cuda"))
    free_bytes["cpu"] = 2**30
    with pytest.raises(MemoryError, match="cpu has"):
        budget.check_model_fits(config.replace(offload_tables=True), 40, torch.device("cuda"))


def test_unsupported_table_leaves_the_model_unchanged():
    layer = LAYERS["peer"]()
    prune.identity(layer.up, "weight")
    with pytest.raises(ValueError, match=r"up\.weight is pruned"):
        peerage.offload_tables(layer)
    layer.up = type("CustomTable", (peerage.Table,), {})(1200, DIM)
    with pytest.raises(TypeError, match="CustomTable"):
        peerage.offload_tables(layer)
    assert not layer.down.is_offloaded


def test_sharding_and_offloading_exclude_each_other():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        with pytest.raises(ValueError, match="offloaded"):
            peerage.shard(peerage.offload_tables(LAYERS["peer"]()), mesh)
        with pytest.raises(ValueError, match="both sharded and offloaded"):
            peerage.offload_tables(peerage.shard(LAYERS["peer"](), mesh))
    finally:
        dist.destroy_process_group()


def test_commands_reject_unsupported_combinations(run_failing_cli, monkeypatch, tmp_path):
    flags = ["--offload-tables", "--out", tmp_path / "run"]
    error = run_failing_cli("finetune", "model", "--data", "text", "--method", "subjects", *flags)
    assert "--offload-tables applies only to --method sparse" in error
    monkeypatch.setattr(pretraining, "get_world_size", lambda: 2)
    assert "--offload-tables requires one process" in run_failing_cli("train", *flags)
    assert not (tmp_path / "run").exists()


def test_loaded_tables_stay_memory_mapped(trained_run):
    tokens = torch.tensor([[1, 2, 3]])
    expected = peerage.load(trained_run)(tokens)
    with emulate_device():
        model = peerage.load(trained_run, DEVICE, offload_tables=True)
        assert_only_tables_are_on_host(model)
        assert_close(model(tokens.to(DEVICE)).cpu(), expected)
    # PyTorch can resize only the storages that it allocated.
    assert not any(table.weight.untyped_storage().resizable() for table in get_named_tables(model).values())


@pytest.mark.slow
def test_commands_never_create_a_table_on_the_device(cli, prose, tmp_path):
    (text_path := tmp_path / "text.txt").write_text(prose[:6000], encoding="utf-8")
    (short_path := tmp_path / "short.txt").write_text(prose[:100], encoding="utf-8")
    run, flags = tmp_path / "run", ["--device", DEVICE, "--offload-tables"]
    sizes = ["--num-experts", 1000, "--model-size", 16, "--num-layers", 1, "--context", 16, "--batch-size", 2]
    cli(
        "train",
        "--preset",
        "tiny",
        *sizes,
        "--data",
        text_path,
        "--steps",
        2,
        "--device",
        "cpu",
        "--out",
        run,
    )
    cli("quantize", run, "--out", tmp_path / "int8")
    commands = [
        ["generate", run, "--temperature", 0, "--max-new-tokens", 3],
        ["generate", tmp_path / "int8", "--temperature", 0, "--max-new-tokens", 3],
        ["eval", run, "--data", short_path],
        ["inspect", run, "--prompt", "the cat"],
    ]
    expected = [cli(*command, "--device", "cpu") for command in commands]
    with emulate_device() as device_mode:
        assert [cli(*command, *flags) for command in commands] == expected
        data_flags = ["--data", short_path, "--background", text_path, "--background-tokens", 256]
        cli("finetune", run, *data_flags, "--steps", 1, "--out", tmp_path / "finetuned", *flags)
        assert "from step 2" in cli("train", "--resume", "--out", run, "--steps", 3, *flags)
    assert [shape for shape in device_mode.shapes if len(shape) == 2 and shape[0] == 1000] == []
    output = cli("train", "--resume", "--out", run, "--steps", 4, "--device", "cpu", "--no-offload-tables")
    assert "from step 3" in output
