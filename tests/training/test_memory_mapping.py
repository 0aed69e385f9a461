"""Memory-mapped safetensors files, and row prefetching for the tables in them."""

import psutil
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from training.run_helpers import read_files

import peerage
from peerage.serialization import tensor_file
from peerage.serialization.tensor_file import StreamedTensor, TensorFile, write_tensors
from peerage.tables import prefetch


def test_tensor_files_are_compatible_with_the_safetensors_library(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_SLICE_ELEMENTS", 10)
    tensors = {"odd_size": torch.arange(3).byte(), "scalar": torch.tensor(7), "empty": torch.ones(0, 2)}
    tensors |= {"bfloat16": torch.randn(9, 3).bfloat16(), "strided": torch.randn(4, 11).T}
    peerage_path, reference_path = tmp_path / "peerage", tmp_path / "reference"
    write_tensors(
        peerage_path,
        {name: StreamedTensor.from_tensor(tensor) for name, tensor in tensors.items()},
        {"a": "é"},
    )
    assert_close(safetensors.torch.load_file(peerage_path), tensors, rtol=0, atol=0)
    safetensors.torch.save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, reference_path
    )
    for path in peerage_path, reference_path:
        assert_close(TensorFile(path).tensors, tensors, rtol=0, atol=0)
    assert all(
        tensor.data_ptr() % tensor.itemsize == 0 for tensor in TensorFile(peerage_path).tensors.values()
    )


@pytest.mark.skipif(not psutil.LINUX, reason="relies on Linux's sparse files and lazy mappings")
def test_a_memory_mapped_table_can_exceed_physical_memory(tmp_path):
    row_count = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 4096
    path = tmp_path / "table.safetensors"
    write_tensors(path, {"table": StreamedTensor(torch.float32, (row_count, 1024), [])}, {})
    with path.open("rb+") as file:
        file.seek((row_count - 1) * 4096, 2)
        file.write(torch.full((1024,), 2.0).numpy().tobytes())
    table = peerage.Table(row_count, 1024, device="meta")
    table.load_state_dict({"weight": TensorFile(path).tensors["table"]}, assign=True)
    prefetch.enable_row_prefetch(table)
    assert table.dot(torch.tensor([[5, -1, row_count - 1]]), torch.ones(1, 1024)).tolist() == [[0, 0, 2048]]


@pytest.mark.skipif(not psutil.LINUX, reason="prefetching uses madvise only on Linux")
def test_rows_are_prefetched_only_after_major_page_faults(trained_run, monkeypatch):
    fault_count, advised_addresses = 0, []
    monkeypatch.setattr(prefetch, "_get_major_fault_count", lambda: fault_count)
    table = peerage.load(trained_run).transformer.blocks[1].ffn.up
    monkeypatch.setattr(
        prefetch, "_advise_range", lambda address, size, advice: advised_addresses.append(address)
    )
    rows = torch.tensor([[900, 4, 900, 5]]).repeat(1, 10)

    def record_prefetches(new_fault_count):
        nonlocal fault_count
        fault_count += new_fault_count
        advised_addresses.clear()
        table.sum(rows, torch.ones(rows.shape))
        return list(advised_addresses)

    # Rows 4 and 5 share a page. A page is prefetched again only when many faults indicate its eviction.
    addresses = [table.weight[4].data_ptr(), table.weight[900].data_ptr()]
    assert [record_prefetches(count) for count in (0, 1, 5, 5, 30)] == [[], [], addresses, [], addresses]


def test_training_a_loaded_model_does_not_modify_its_checkpoint(trained_run):
    original_files, model = read_files(trained_run), peerage.load(trained_run)
    tokens, optimizer = torch.arange(20)[None], peerage.RowAdamW(peerage.split_parameters(model)[0], lr=0.1)
    model(tokens).sum().backward()
    optimizer.step()
    assert not model(tokens).equal(peerage.load(trained_run)(tokens))
    assert read_files(trained_run) == original_files
