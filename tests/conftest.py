import os
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from peerage.cli import main

# Inductor's cache of backward graphs does not notice an edit to a backward formula.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# On a GPU each new shape compiles kernels, so there are fewer examples, and none is shrunk.
settings.register_profile(
    "quick",
    derandomize=True,
    phases=[Phase.generate] if torch.cuda.is_available() else list(Phase),
    database=None,
    deadline=None,
    max_examples=5 if torch.cuda.is_available() else 40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _isolate_token_cache(tmp_path_factory):
    os.environ["PEERAGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def prose():
    """About 110 kB of lines that a small model can learn."""
    choose = random.Random(0).choice
    words = (
        ["the cat", "a naïve dog", "my 鳥"],
        ["sees", "likes", "feeds"],
        ["seven", "forty", "no", "many"],
        ["fish", "mice", "owls"],
    )
    return "".join(" ".join(map(choose, words)) + choose([".\n", "!\n", ". "]) for _ in range(4500))


@pytest.fixture(scope="session")
def prose_path(prose, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "prose.txt"
    path.write_text(prose, encoding="utf-8")
    return path


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, and return what it printed."""

    def run_command(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def run_failing_cli(capsys):
    """Run a command that must fail, and return its one-line error message."""

    def run_command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code
        assert status != 0
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


@pytest.fixture(scope="session")
def tiny_train_command(prose_path):
    """Train a PEER model. The tests of the default layer append `--ffn ngram`."""
    flags = ["--data", str(prose_path), "--steps", "40", "--device", "cpu"]
    return ["train", "--ffn", "peer", "--preset", "tiny", *flags]


@pytest.fixture(scope="session")
def trained_run(tiny_train_command, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("trained")
    assert main([*tiny_train_command, "--out", str(run_directory)]) == 0
    return run_directory
