"""The `peerage` command. A subcommand imports PyTorch only when it runs, so that `--help` is fast."""

import os
import re
import sys
from collections.abc import Sequence

import peerage
from peerage.cli import bench, compare, eval, export, finetune, generate, inspect, quantize, train
from peerage.cli.parsing import CommandParser
from peerage.cli.printing import escape_control_characters

_COMMANDS = {
    "train": train,
    "generate": generate,
    "eval": eval,
    "inspect": inspect,
    "compare": compare,
    "finetune": finetune,
    "export": export,
    "quantize": quantize,
    "bench": bench,
}


def build_parser() -> CommandParser:
    parser = CommandParser(prog="peerage", description=peerage.__doc__)
    parser.add_argument("--version", action="version", version=f"peerage {peerage.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    try:
        _COMMANDS[arguments.pop("command")].run_command(**arguments)
    except BrokenPipeError:  # The process that reads stdout, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as interrupt:
        print(
            escape_control_characters(f"peerage: interrupted{'; ' * bool(interrupt.args)}{interrupt}"),
            file=sys.stderr,
        )
        return 130
    except (OSError, ValueError, MemoryError, FloatingPointError, ModuleNotFoundError) as error:
        has_filename = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if has_filename else str(error)  # type: ignore[union-attr]
        fallback = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
        return _report_error(message.strip() or fallback)
    except RuntimeError as error:  # PyTorch's CPU allocator raises plain `RuntimeError`.
        if not re.search("can't allocate memory|not enough memory|out of memory", str(error)):
            raise
        return _report_error(f"out of memory ({str(error).splitlines()[0]})")
    return 0


def _report_error(message: str) -> int:
    print(f"peerage: error: {escape_control_characters(message, one_line=True)}", file=sys.stderr)
    return 1
