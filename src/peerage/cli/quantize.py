"""Write a copy of a trained model with its expert tables quantized to 8 or 4 bits."""

import argparse

from peerage.cli.printing import print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_directory",
        metavar="DIR",
        help="directory of the training run or graft to quantize; it is not modified",
    )
    parser.add_argument(
        "--bits",
        type=int,
        choices=(8, 4),
        default=8,
        help="number of bits per element of the expert tables (default: 8)",
    )
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="output directory for the quantized model"
    )


def run_command(run_directory: str, bits: int, out: str) -> None:
    from peerage.quantization import quantize_directory
    from peerage.runs.directories import OutputDirectory

    output_directory = OutputDirectory(out)
    quantize_directory(run_directory, output_directory, bits)
    total_bytes = sum(path.stat().st_size for path in output_directory.path.glob("*.safetensors"))
    print_text(
        f"{output_directory.path} contains {total_bytes / 1e6:,.1f} MB of weights, with {bits}-bit tables"
    )
