"""Every kernel compiles for Ampere and Hopper, without register spills and with vectorized loads.

No GPU is needed. One process cannot both interpret and compile Triton kernels, so compilation happens in
subprocesses that run this file.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch

from peerage.ops.packing import INT4, INT8, pack_rows

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

ARCHITECTURES = [80, 90]
KERNELS = {
    "gather._gather_dot_kernel",
    "gather._gather_sum_kernel",
    "topk._rank_sub_keys_kernel",
    "rows._segment_sum_kernel",
    "rows._row_sum_kernel",
    "rows._row_update_kernel",
}
# These read indices or candidates, not rows.
INDEX_KERNELS = {"topk._combine_factors_kernel", "sorting._copy_valid_rows_kernel"}
ASSERTING_KERNELS = {
    "gather._gather_dot_kernel",
    "gather._gather_sum_kernel",
    "sorting._copy_valid_rows_kernel",
}
DTYPES = ["float32", "bfloat16", "float16"]


def find_row_load_sizes(compiled):
    """Yield the bytes per load instruction for each floating-point tile with at least 16 bytes per thread."""
    ttgir = compiled.asm["ttgir"]
    layouts = dict(re.findall(r"(#blocked\d*) = #ttg.blocked<\{sizePerThread = (\[.*?\])", ttgir))
    tile_pattern = r"(?:tt.load|async_copy_global).*?tensor<(\d+)x(\d+)x!tt.ptr<b?f(\d+)>, (#blocked\d*)>"
    for height, width, bits, layout in re.findall(tile_pattern, ttgir):
        if int(height) * int(width) * int(bits) // 8 >= 16 * 32 * compiled.metadata.num_warps:
            yield min(max(json.loads(layouts[layout])) * int(bits) // 8, 16)


def inspect_kernel(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
        resource_usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {
        "registers": int(re.search(r"REG:(\d+)", resource_usage)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", sass)),
        "has_assert": "__assertfail" in compiled.asm["ptx"],
        "shared_bytes": compiled.metadata.shared,
        "row_load_sizes": sorted(set(find_row_load_sizes(compiled))),
        "instructions": sorted(set(re.findall(r"\bLDG(?:STS)?\.\S+", sass))),
    }


def build_all_kernels(architecture):
    """Call each op with a layer's typical arguments, compiling its kernels instead of launching them."""
    from triton.backends.compiler import GPUTarget

    from peerage.ops import triton as backend

    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=int, get_current_stream=int, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    builds = []

    def build_kernel(kernel, num_programs, *args, **constants):
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        builds.append(
            {"kernel": name, **case, **inspect_kernel(kernel.warmup(*args, grid=(1,), **constants))}
        )

    for module in backend.gather, backend.hashing, backend.rows, backend.sorting, backend.topk:
        module.launch_kernel = build_kernel
    for dtype, width in [*((dtype, 1024) for dtype in DTYPES), ("bfloat16", 129)]:
        case = {"dtype": dtype, "width": width}
        table, vectors, coefs = (
            torch.zeros(64, size, dtype=getattr(torch, dtype)) for size in (width, width, 128)
        )
        rows, fp32_buffer = torch.zeros(64, 128, dtype=torch.int64), torch.zeros(64, width)
        backend.gather_dot(coefs, table, rows, vectors, None)
        backend.gather_sum(vectors, table, rows, coefs, None)
        backend.row_sum(fp32_buffer, rows, coefs.float(), vectors, 64)
        backend.row_squares(fp32_buffer, rows, coefs.float(), vectors, 64)
        backend.row_update(table, fp32_buffer, rows, coefs.float(), vectors, 0.1, 0.9, 1e-8, 0.0, 2**40, None)
        queries = table.new_zeros(64, 8, 2, width // 8 + width % 2)
        # A router casts its keys to the queries' dtype, so mixed dtypes only need to compile.
        for key_dtype in [table.dtype, torch.float32] if width % 2 else [table.dtype]:
            keys = torch.zeros(8, 2000, queries.shape[3], dtype=key_dtype)
            backend.product_topk(torch.zeros(64, 8, 16), rows, queries, keys, [1000, 1000], 16, 16)
    # Other tile sizes: narrow and very wide rows, one token, and the largest k.
    for width, num_tokens, k in (128, 1, 32), (8192, 64, 128):
        case = {"dtype": "bfloat16", "width": width}
        table, rows = (
            torch.zeros(num_tokens, width, dtype=torch.bfloat16),
            torch.zeros(num_tokens, k, dtype=torch.int64),
        )
        backend.gather_dot(rows.bfloat16(), table, rows, table, None)
        backend.gather_sum(table, table, rows, rows.bfloat16(), None)
        scalars = 0.1, 0.9, 1e-8, 0.0, 2**40, None, torch.tensor(0.5), torch.tensor(1)
        backend.row_update(table, table.float(), rows, rows.float(), table, *scalars)
        queries, keys = table.new_zeros(num_tokens, 1, 2, 32), table.new_zeros(1, 512, 32)
        backend.product_topk(rows.float(), rows, queries, keys, [256, 256], k, k)
    for packing in INT8, INT4:
        case = {"dtype": f"int{packing.bits}", "width": 1024}
        table, rows = pack_rows(torch.zeros(64, 1024), packing), torch.zeros(64, 128, dtype=torch.int64)
        vectors = torch.zeros(64, 1024, dtype=torch.bfloat16)
        backend.gather_dot(rows.bfloat16(), table, rows, vectors, None)
        backend.gather_sum(vectors, table, rows, rows.bfloat16(), None)
    case = {"dtype": "index", "width": 0}
    backend.hash_ngrams(rows, rows[:3], [1, 2, 3], [4, 5, 6], [7, 8, 2**31 - 2], 1000)
    return builds


@pytest.fixture(scope="module")
def builds():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    processes = {
        architecture: subprocess.Popen(
            [sys.executable, __file__, str(architecture)], env=environment, stdout=subprocess.PIPE
        )
        for architecture in ARCHITECTURES
    }
    outputs = {architecture: process.communicate()[0] for architecture, process in processes.items()}
    assert not any(process.returncode for process in processes.values())
    return {architecture: json.loads(output) for architecture, output in outputs.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_aligned_kernels_have_no_spills_and_use_16_byte_loads(builds, architecture, dtype):
    aligned_builds = [
        build for build in builds[architecture] if build["dtype"] == dtype and build["width"] != 129
    ]
    assert {build["kernel"] for build in aligned_builds} == KERNELS | INDEX_KERNELS
    assert not [build for build in aligned_builds if build["spills"]]
    aligned_builds = [build for build in aligned_builds if build["kernel"] in KERNELS]
    assert all(build["row_load_sizes"] for build in aligned_builds if build["width"] == 1024)
    for build in aligned_builds:
        assert set(build["row_load_sizes"]) <= {16}, build
        assert any(".128" in load for load in build["instructions"]), build
        # Only `gather_sum` has scalar 16-bit loads, for its coefficients.
        assert build["kernel"] == "gather._gather_sum_kernel" or "U16" not in str(build["instructions"]), (
            build
        )
        assert build["shared_bytes"] <= 99 * 1024, build  # The lowest shared memory limit of any Ampere GPU.


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_odd_widths_compile(builds, architecture):
    assert {
        build["kernel"] for build in builds[architecture] if build["width"] == 129
    } == KERNELS | INDEX_KERNELS


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_that_load_row_indices_assert_their_range(builds, architecture):
    assert all(
        build["has_assert"] == (build["kernel"] in ASSERTING_KERNELS) for build in builds[architecture]
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_gathers_compile_without_spills(builds, architecture):
    assert [build["spills"] for build in builds[architecture] if build["dtype"] in ("int8", "int4")] == [
        0
    ] * 4


if __name__ == "__main__":
    print(json.dumps(build_all_kernels(int(sys.argv[1]))))
