"""Run the comparisons of docs/evidence.md, and record their tables.

python benchmarks/comparison.py [TITLE...]
"""

import sys
import tempfile

from harness import record_table

from peerage import cli
from peerage.runs.directories import ComparisonDirectory

SHORT_STEPS, LONG_STEPS = 160, 480
CORPUS_FLAGS = {
    "prose": "--data gcide-tail.txt --validation-fraction 0.005",
    "code": "--validation-fraction 0.025",
}
COMMON_FLAGS = "--preset laptop --budget steps --max-dense-budget 2.5"
BUDGET_FLAGS = {
    SHORT_STEPS: "--kinds ngram ngram-embedding peer-tokens",
    LONG_STEPS: "--kinds ngram peer-tokens --fixed-lr-kinds ngram peer-tokens",
}
ABLATION_FLAGS = "--kinds peer pkm moe dense-haiku --lr-factors 1 2 4 --seeds 1 --num-experts 65536"
COLUMNS = "", "perplexity", "usage", "lr", "steps", "seconds", "step time", "speedup"


def format_title(corpus: str, steps: int) -> str:
    return f"Speedup on {corpus}, {steps} steps"


def list_comparisons() -> dict[str, str]:
    """Return the flags of each comparison by its title."""
    comparisons = {
        format_title(corpus, steps): f"{flags} --steps {steps} {budget_flags}"
        for corpus, flags in CORPUS_FLAGS.items()
        for steps, budget_flags in BUDGET_FLAGS.items()
    }
    comparisons["Other layers on prose"] = f"{CORPUS_FLAGS['prose']} --steps {SHORT_STEPS} {ABLATION_FLAGS}"
    return {title: f"{COMMON_FLAGS} {flags}" for title, flags in comparisons.items()}


def record_comparison(title: str, flags: str) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        if exit_status := cli.main(["compare", *flags.split(), "--out", output_directory]):
            sys.exit(exit_status)
        report = ComparisonDirectory(output_directory).table_path.read_text(encoding="utf-8")
    header, _separator, *lines = report.split("\n\n")[0].splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *lines)]
    indices = [table[0].index(column) for column in COLUMNS]
    record_table(title, [[row[index] for index in indices] for row in table], f"peerage compare {flags}")


def main() -> None:
    comparisons = list_comparisons()
    for title in sys.argv[1:] or comparisons:
        record_comparison(title, comparisons[title])


if __name__ == "__main__":
    main()
