"""Functions that read and compare run directories."""

import safetensors.torch
from torch.testing import assert_close

from peerage.runs.metrics import read_metrics

PNG_SIGNATURE = b"\x89PNG"


def read_untimed_metrics(run_directory):
    """Return the records in `metrics.jsonl`, with the nondeterministic timings set to None."""
    timings = dict.fromkeys(["seconds", "tokens_per_second", "mfu"])
    return [record | timings for record in read_metrics(run_directory / "metrics.jsonl")]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_runs_equal(actual_directory, expected_directory):
    """Assert that the metrics and the checkpoint tensors of two runs are exactly equal."""
    assert read_untimed_metrics(actual_directory) == read_untimed_metrics(expected_directory)
    actual, expected = (
        safetensors.torch.load_file(directory / "checkpoint.safetensors")
        for directory in (actual_directory, expected_directory)
    )
    assert_close(actual, expected, rtol=0, atol=0)
