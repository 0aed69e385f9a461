"""Lazy imports, and the error messages of the command line."""

import subprocess
import sys

import pytest

import peerage


def get_imported_modules(code):
    """Run `code` in a new interpreter, and return the names in its `sys.modules`."""
    program = f"import sys, contextlib\nwith contextlib.suppress(SystemExit): {code}\nprint(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return set(result.stdout.split())


@pytest.mark.slow
def test_help_does_not_import_torch_and_a_layer_does_not_import_tokenizers():
    modules = get_imported_modules("from peerage.cli import main; main(['train', '--help'])")
    assert not {"torch", "numpy"} & modules
    modules = get_imported_modules("import peerage, torch; peerage.PEER(4, num_experts=16)(torch.ones(4))")
    assert "numba" in modules
    assert not {"tokenizers", "matplotlib", "torch._dynamo"} & modules


def test_every_name_in_all_is_importable():
    assert all(callable(getattr(peerage, name)) for name in peerage.__all__)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt: no such file"),
        ("--data short.txt", "short.txt: too short"),
        ("--steps 0", "--steps must be at least 1, not 0"),
        ("--steps many", "--steps: invalid int value"),
        ("--lr nan", "--lr must be finite"),
        ("--ffn sparse", "--ffn: invalid choice"),
        ("--ffn peer --num-experts 1009", "nearest counts that do are 1008 and 1012"),
        ("--num-experts 2000000000", "this run needs about"),
        ("--device tpu", "--device tpu is not available"),
        ("--tokenizer missing.json", "missing.json: No such file"),
        ("--resume --steps 300", "no such directory"),
        ("--ffn-blocks 9", "--ffn-blocks 9 must be from 0 to 3"),
    ],
)
def test_invalid_flags_print_a_one_line_error_and_create_no_output(
    run_failing_cli, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("a few words")
    assert message in run_failing_cli("train", "--out", "run", *flags.split())
    assert not (tmp_path / "run").exists()
