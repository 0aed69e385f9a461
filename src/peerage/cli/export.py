"""Export a training run in the Hugging Face transformers format."""

import argparse

from peerage.cli.printing import print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", metavar="DIR", help="directory of the training run to export")
    parser.add_argument("--out", metavar="DIR", required=True, help="output directory for the exported model")


def run_command(run_directory: str, out: str) -> None:
    from peerage.hf import export

    export(run_directory, out)
    print_text(
        f"Exported to {out}. Load it with AutoModelForCausalLM and AutoTokenizer, after `import peerage.hf`"
    )
