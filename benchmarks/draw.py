"""Regenerate the manual's tables and plots from the results file.

    python benchmarks/draw.py

The text between `<!-- results: PREFIX -->` and `<!-- end -->` in a page is replaced by all tables whose
titles start with PREFIX. The prefix `headline` gives a summary instead.
"""

import math
import re
from pathlib import Path

from comparison import CORPUS_FLAGS, LONG_STEPS, SHORT_STEPS, format_title
from harness import RESULTS_PATH
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from peerage.bench.case import Case
from peerage.bench.results import (
    MEMORY_HEADING,
    TIME_HEADINGS,
    Row,
    format_number,
    format_results,
    read_results,
)

ROOT = Path(__file__).parents[1]
PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS_BLOCK_PATTERN = re.compile(
    r"(?P<start><!-- results: (?P<prefix>.*?) -->\n).*?(?P<end><!-- end -->)", re.DOTALL
)

PEERAGE_COLOR, BASELINE_COLOR = "#d9480f", "#868e96"
IMPLEMENTATION_LABELS = {
    "peerage": "peerage",
    "peer-pytorch": "peer-pytorch",
    "peer-pytorch-compiled": "peer-pytorch, compiled",
    "pytorch": "built-in PyTorch ops",
    "dense": "dense FFN",
}
KIND_LABELS = {"ngram": "n-gram experts", "peer-tokens": "PEER on tokens", "dense": "dense"}
METRIC_HEADINGS = TIME_HEADINGS | {"peak_gib": MEMORY_HEADING}


def find_rows(title_prefix: str) -> list[Row]:
    if not (rows := [row for row in read_results(RESULTS_PATH) if row["case"].startswith(title_prefix)]):
        raise ValueError(f"{RESULTS_PATH}: no table has a title that starts with {title_prefix!r}")
    return rows


def find_table(title: str) -> dict[str, Row]:
    """Return the rows of the first table with exactly this title, keyed by implementation."""
    rows = [row for row in find_rows(title) if row["case"] == title]
    return {row["implementation"]: row for row in rows if row["machine"] == rows[0]["machine"]}


def format_headline() -> str:
    rows = find_table(Case().format_title())
    forward, token, step, memory = (
        format_number(rows["peer-pytorch"][column] / rows["peerage"][column], 2) for column in METRIC_HEADINGS
    )
    short, long = (
        " and ".join(
            f"{find_table(format_title(corpus, steps))['ngram']['figures']['speedup']} as fast on {corpus}"
            for corpus in CORPUS_FLAGS
        )
        for steps in (SHORT_STEPS, LONG_STEPS)
    )
    return (
        f"Compared with `peer-pytorch`, peerage is {forward}× as fast in the forward pass, {token}× for a "
        f"single token and {step}× for a training step, with 1/{memory} of the peak memory.\n"
        f"The default recipe reaches a tuned dense model's loss {long}, in a run of {LONG_STEPS} steps. "
        f"In one of {SHORT_STEPS} steps, it is {short}.\n{format_recall_headline()}"
    )


def format_recall_headline() -> str:
    rows = find_table("Facts on SmolLM2-135M-Instruct")
    ours, lora = (rows[name]["figures"] for name in ("peerage, plain text", "LoRA with replay"))
    our_recall, lora_recall = (" and ".join(figures["recall"].split(", ")) for figures in (ours, lora))
    return (
        f"Taught 200 facts as plain text, SmolLM2-135M-Instruct recalls {our_recall} in other wordings (two "
        f"seeds), and its loss on other text rises by {ours['forgetting']} nats. LoRA with replay recalls "
        f"{lora_recall}, and its loss rises by {lora['forgetting']}."
    )


def insert_results(page_text: str) -> str:
    """Return `page_text` with each results block regenerated."""

    def format_block(match: re.Match[str]) -> str:
        prefix = match["prefix"]
        content = format_headline() if prefix == "headline" else format_results(find_rows(prefix))
        return f"{match['start']}\n{content}\n\n{match['end']}"

    return RESULTS_BLOCK_PATTERN.sub(format_block, page_text)


def plot_bars(panels: dict[str, dict[str, float]], significant_digits: int) -> Figure:
    """Plot one bar chart per panel, with its first bar highlighted."""
    figure = Figure(figsize=(9, 1.8), layout="constrained")
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        colors = [PEERAGE_COLOR] + [BASELINE_COLOR] * (len(values) - 1)
        bars = axes.barh(list(values), list(values.values()), color=colors)
        axes.bar_label(
            bars, [format_number(value, significant_digits) for value in values.values()], padding=3
        )
        axes.set(
            title=title, xticks=[], xlim=(0, 1.35 * max(values.values())), ylim=(len(values) - 0.5, -0.5)
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    return figure


def plot_speed() -> Figure:
    rows = find_table(Case().format_title())
    panels = {
        heading: {label: rows[name][column] for name, label in IMPLEMENTATION_LABELS.items()}
        for column, heading in METRIC_HEADINGS.items()
    }
    return plot_bars(panels, significant_digits=2)


def plot_quality() -> Figure:
    """Plot the final loss of each complete run against its training time."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, corpus in zip(figure.subplots(1, len(CORPUS_FLAGS)), CORPUS_FLAGS, strict=True):
        # Each comparison times its own steps, so all use the dense step time of the longer one.
        dense = find_table(format_title(corpus, LONG_STEPS))["dense"]["figures"]
        step_seconds = parse_number(dense["seconds"]) / parse_number(dense["steps"])
        for (kind, label), color in zip(
            KIND_LABELS.items(), (PEERAGE_COLOR, "C0", BASELINE_COLOR), strict=True
        ):
            rows = (
                row
                for row in find_rows(f"Speedup on {corpus}")
                if row["implementation"].split(",")[0] == kind
            )
            points = sorted(
                (
                    parse_number(figures["steps"]) * parse_number(figures["step time"]) * step_seconds,
                    math.log(parse_number(figures["perplexity"])),
                )
                for figures in (row["figures"] for row in rows)
            )
            axes.plot(*zip(*points, strict=True), "o-", color=color, label=label)
        axes.set(title=corpus, xlabel="training seconds", ylabel="final validation loss", xscale="log")
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
        axes.grid(alpha=0.3)
    axes.legend()
    return figure


def parse_number(cell: str) -> float:
    """Return the first number in a cell such as `1,200`, `0.75×` or `13.2 ± 0.1`."""
    return float(cell.split()[0].replace(",", "").removesuffix("×"))


def save_plots() -> None:
    for name, plot in {"speed": plot_speed, "quality": plot_quality}.items():
        plot().savefig(ROOT / "docs" / "plots" / f"{name}.png", dpi=100)


def main() -> None:
    for path in PAGE_PATHS:
        path.write_text(insert_results(path.read_text(encoding="utf-8")), encoding="utf-8")
    save_plots()


if __name__ == "__main__":
    main()
