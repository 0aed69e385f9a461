import copy

import pytest
import torch
from helpers import DIM, LAYERS, LAYERS_WITH_TABLES, get_output
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import peerage
from peerage.ops.packing import INT4, INT8, align_width, get_table_width, pack_rows, unpack_rows
from peerage.tables import get_named_tables


def test_packed_bytes_match_the_documented_format():
    row = torch.zeros(1, 32)
    row[0, [0, 1, 16]] = torch.tensor([-4.0, 1.5, -0.5])
    int4_scale, int8_scale = [0x00, 0x3F], [0x00, 0x3D]  # 1/2 and 1/32 in little-endian bf16.
    assert pack_rows(row, INT4)[0].tolist() == [0xF8, 0x03, *[0] * 14, *int4_scale]
    assert pack_rows(row, INT8)[0].tolist() == [-128, 48, *[0] * 14, -16, *[0] * 15, *int8_scale]
    assert [4 * 512 / packing.get_row_bytes(512) for packing in (INT8, INT4)] == pytest.approx(
        [3.94, 7.11], abs=0.01
    )


@given(
    width=st.integers(1, 300),
    packing=st.sampled_from([INT8, INT4]),
    magnitude=st.sampled_from([0, 1e-30, 1, 1e30]),
)
def test_quantization_error_is_bounded_by_the_step_size(width, packing, magnitude):
    rows = torch.randn(3, width) * magnitude
    packed = pack_rows(rows, packing)
    assert get_table_width(packed) == align_width(width)
    values, step = unpack_rows(packed), rows.abs().amax(dim=1, keepdim=True) / 2 ** (packing.bits - 1)
    assert ((values[:, :width] - rows).abs() <= 1.5 * step).all()
    assert not values[:, width:].any()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", LAYERS_WITH_TABLES)
def test_quantized_layer_matches_dequantized_output_and_input_gradient(name, bits):
    dequantized, x = LAYERS[name](), torch.randn(2, 5, DIM, requires_grad=True)
    quantized = peerage.quantize(copy.deepcopy(dequantized), bits)
    for float_table, packed_table in zip(
        get_named_tables(dequantized).values(), get_named_tables(quantized).values(), strict=True
    ):
        float_table.weight.data = unpack_rows(packed_table.weight)[:, : float_table.width].contiguous()
    results = [
        (y := get_output(layer(x)), torch.autograd.grad(y.sin().sum(), x))
        for layer in (quantized, dequantized)
    ]
    assert_close(*results)


def test_quantized_tables_stay_shared_and_reject_invalid_operations():
    first_layer = LAYERS["peer"]()
    model = torch.nn.Sequential(first_layer, LAYERS["peer"](share_tables_with=first_layer))
    float_state_dict = copy.deepcopy(model.state_dict())
    peerage.quantize(model)
    assert model[0].up is model[1].up
    for use_for_training in (
        lambda: peerage.RowAdamW(model.parameters()),
        model.requires_grad_,
        first_layer.reset_parameters,
    ):
        with pytest.raises((ValueError, RuntimeError), match="a quantized table cannot be trained"):
            use_for_training()
    with pytest.raises(RuntimeError, match="quantize both to the same number of bits"):
        model.load_state_dict(float_state_dict)
    with pytest.raises(ValueError, match="already quantized"):
        peerage.quantize(model, 4)
    with pytest.raises(ValueError, match="bits=3 must be 8 or 4"):
        peerage.quantize(model, 3)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3.4e38, -1e300])
def test_unrepresentable_value_raises_and_leaves_model_unchanged(value, bits, monkeypatch):
    # With this slice size, row 57 is not in the first slice.
    monkeypatch.setattr("peerage.serialization.tensor_file._SLICE_ELEMENTS", 80)
    layer = peerage.PEER(8, num_experts=100, dtype=torch.float64)
    layer.up.weight.detach()[57, 3] = value
    expected_tables = get_named_tables(layer)
    with pytest.raises(ValueError, match=r"cannot quantize up\.weight: row 57, column 3 is"):
        peerage.quantize(layer, bits)
    assert get_named_tables(layer) == expected_tables


@pytest.mark.parametrize("bits", [8, 4])
def test_largest_accepted_value_dequantizes_exactly(bits):
    layer, max_value = peerage.PEER(8, num_experts=100), torch.finfo(torch.bfloat16).max
    layer.up.weight.detach()[0, 0] = max_value
    assert unpack_rows(peerage.quantize(layer, bits).up.weight)[0, 0] == max_value
