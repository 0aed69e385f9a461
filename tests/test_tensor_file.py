import pytest
import safetensors.torch
import torch

from peerage.serialization.tensor_file import StreamedTensor, TensorFile, write_tensors


def is_supported_by_safetensors(dtype):
    try:
        safetensors.torch.save({"tensor": torch.zeros(16, dtype=torch.uint8).view(dtype)})
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False
    return True


ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPES = sorted(filter(is_supported_by_safetensors, ALL_DTYPES), key=str)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_round_trips_with_the_safetensors_library(dtype, tmp_path):
    matrix = torch.randint(2 if dtype == torch.bool else 256, (3, 40), dtype=torch.uint8).view(dtype)
    tensors = {"matrix": matrix, "empty": torch.empty(0, 2, dtype=dtype)}
    expected_path, actual_path = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    safetensors.torch.save_file(tensors, expected_path)
    write_tensors(
        actual_path, {name: StreamedTensor.from_tensor(tensor) for name, tensor in tensors.items()}, {}
    )
    for loaded in TensorFile(expected_path).tensors, safetensors.torch.load_file(actual_path):
        for name, expected in tensors.items():
            assert (loaded[name].dtype, loaded[name].shape) == (dtype, expected.shape)
        assert loaded["matrix"].view(torch.uint8).equal(matrix.view(torch.uint8))


def test_conjugate_view_is_resolved_when_written(tmp_path):
    expected = torch.randn(3, dtype=torch.complex64).conj()
    write_tensors(tmp_path / "file", {"tensor": StreamedTensor.from_tensor(expected)}, {})
    assert safetensors.torch.load_file(tmp_path / "file")["tensor"].equal(expected)


def test_unsupported_dtype_error_names_the_tensor(tmp_path):
    with pytest.raises(ValueError, match=r"phases has dtype torch\.complex128"):
        write_tensors(
            tmp_path / "file",
            {"phases": StreamedTensor.from_tensor(torch.zeros(1, dtype=torch.complex128))},
            {},
        )
