import runpy
import tempfile

import numpy as np
import pytest
from numba.core import config
from numba.core.codegen import JITCPUCodegen

from peerage.ops.cpu import launch, simd


@pytest.mark.slow
def test_functions_compile_without_a_writable_cache_directory(monkeypatch):
    def deny_write(*args, **kwargs):
        raise PermissionError

    def increment_value(value):
        return value + 1

    def fill_ones(thread_index, num_threads, output):
        output[thread_index::num_threads] = 1

    assert launch.jit_serial(increment_value).stats.cache_path is not None
    # Numba probes each directory with a temporary file. Permission bits would not stop the root user.
    monkeypatch.setattr(tempfile, "TemporaryFile", deny_write)
    compiled = launch.jit_serial(increment_value)
    assert compiled.stats.cache_path is None
    assert compiled(1) == 2
    output = np.zeros(3)
    launch.jit_kernel(fill_ones)(output, multiply_adds=1)
    assert output.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("cpu_features", "enable_avx"), [(None, 1), (None, 0), ("", 1)])
def test_vector_width_follows_the_features_that_numba_targets(monkeypatch, cpu_features, enable_avx):
    monkeypatch.setattr(config, "CPU_FEATURES", cpu_features)  # NUMBA_CPU_NAME=generic sets it to "".
    monkeypatch.setattr(config, "ENABLE_AVX", enable_avx)
    _, _, expected_features = JITCPUCodegen("probe").magic_tuple()
    namespace = runpy.run_path(simd.__file__)
    assert namespace["CPU_FEATURES"] == expected_features
    assert namespace["NUM_LANES"] == (32 if "+avx512f" in expected_features else 16)
