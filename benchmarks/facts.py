"""Teach a model generated facts with `peerage finetune`, LoRA and full finetuning, and compare the results.

    python benchmarks/facts.py --held-out lee_background.cor

Each measurement is saved in `--out` and reused, so an interrupted benchmark continues. Delete a file there to
measure it again. Only the wall-clock times of the last table need an idle machine.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fact_baselines
import torch
from fact_metrics import Evaluation, encode_statements, measure_chat_recall, measure_recall
from fact_sets import PEOPLE, TOWNS, Fact, format_statements, format_test_statements, generate_facts
from harness import record_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from peerage.hf import load_graft
from peerage.utils.devices import retain_freed_memory

type Measurement = dict[str, float]

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = 0, 1
FACT_COUNT, TUNING_FACT_COUNT = 200, 70
LEARNING_RATES = {"LoRA": (1e-3, 3e-3, 9e-3), "full finetuning": (3e-5, 1e-4, 3e-4)}
BASELINES = "LoRA", "LoRA with replay", "full finetuning"
BATCH_COUNT, SMALL_FACT_COUNT = 10, 40
FORMATS = {
    "recall": "{:.1%}",
    "trained wording": "{:.0%}",
    "forgetting": "{:.3f}",
    "similar names": "{:.1%}",
    "after a name": "{:.2f}",
    "CPU seconds": "{:,.0f}",
    "MB": "{:,.1f}",
}
BATCH_RECALL_NAMES = "first batch, at once", "first batch, at the end", "last batch"


def format_records(facts: list[Fact], wording_count: int | None = None) -> list[str]:
    return [json.dumps(statement._asdict()) for statement in format_statements(facts, wording_count)]


def format_sentences(facts: list[Fact], wording_count: int | None = None) -> list[str]:
    return [f"{prompt}{completion}." for _, prompt, completion in format_statements(facts, wording_count)]


def format_conversations(facts: list[Fact]) -> list[str]:
    return [
        json.dumps({"prompt": relation.training_question.format(subject), "completion": answer})
        for subject, relation, answer in facts
    ]


# The name and the lines of the file that `finetune` reads.
INPUTS: dict[str, tuple[str, Callable[[list[Fact]], list[str]]]] = {
    "records": ("facts.jsonl", format_records),
    "plain text": ("facts.txt", format_sentences),
    "records, one wording": ("facts.jsonl", functools.partial(format_records, wording_count=1)),
    "plain text, one wording": ("facts.txt", functools.partial(format_sentences, wording_count=1)),
    "chat, one wording": ("facts.jsonl", format_conversations),
}


def run_finetune(model: str | Path, form: str, facts: list[Fact], seed: int, out: Path) -> Measurement:
    """Run the command with its default settings, and return its costs."""
    file_name, format_lines = INPUTS[form]
    data_path = out.with_name(file_name)
    data_path.write_text("\n".join(format_lines(facts)), encoding="utf-8")
    arguments = ["finetune", model, "--data", data_path, "--out", out, "--seed", str(seed)]
    start = os.times()
    subprocess.run([sys.executable, "-m", "peerage", *arguments], check=True)
    end = os.times()
    return {
        "seconds": end.elapsed - start.elapsed,
        "CPU seconds": end.children_user + end.children_system - start.children_user - start.children_system,
        "MB": sum(path.stat().st_size for path in out.iterdir()) / 1e6,
    }


def split_batches(facts: list[Fact]) -> list[list[Fact]]:
    """Put half of each subject's facts in one batch, and the other half in the next (or the first)."""
    first_relations = PEOPLE.relations[: len(PEOPLE.relations) // 2]
    first_halves = [fact for fact in facts if fact.relation in first_relations]
    second_halves = [fact for fact in facts if fact.relation not in first_relations]
    size = len(first_halves) // BATCH_COUNT
    second_halves = second_halves[-size:] + second_halves[:-size]
    starts = range(0, len(first_halves), size)
    return [first_halves[start : start + size] + second_halves[start : start + size] for start in starts]


class Benchmark:
    """The measurements of one model."""

    def __init__(self, model_name: str, held_out_path: Path, output_directory: Path) -> None:
        self.label = Path(model_name).name
        self.model_name, self._held_out_path = model_name, held_out_path
        self.directory = output_directory / self.label
        self.directory.mkdir(parents=True, exist_ok=True)
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        self._evaluations: dict[int, Evaluation] = {}

    def load_base(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.model_name, dtype=torch.float32)

    def evaluate(self, model: Any, seed: int) -> Measurement:
        if seed not in self._evaluations:
            facts = generate_facts(PEOPLE, FACT_COUNT, seed)
            self._evaluations[seed] = Evaluation(self.load_base(), self.tokenizer, facts, self._held_out_path)
        return self._evaluations[seed].measure(model)

    def get_measurement(self, name: str, measure: Callable[[], Measurement]) -> Measurement:
        if not (path := self.directory / f"{name}.json").exists():
            path.write_text(json.dumps(measure()), encoding="utf-8")
        measurement = json.loads(path.read_bytes())
        print(self.model_name, name, measurement, flush=True)
        return measurement

    def train_baseline(self, method: str, facts: list[Fact], lr: float, seed: int) -> tuple[Any, Measurement]:
        torch.manual_seed(seed)
        start_seconds, model = time.process_time(), self.load_base()
        background = fact_baselines.sample_background(model) if "replay" in method else []
        model = fact_baselines.add_lora(model) if "LoRA" in method else model
        examples = encode_statements(self.tokenizer, format_statements(facts))
        fact_baselines.train(model, examples, background, lr, seed)
        trained_bytes = sum(param.nbytes for param in model.parameters() if param.requires_grad)
        return model, {"CPU seconds": time.process_time() - start_seconds, "MB": trained_bytes / 1e6}

    def tune_baseline(self, method: str) -> dict[float, float]:
        """Return the recall on the tuning facts at each learning rate."""
        facts = generate_facts(TOWNS, TUNING_FACT_COUNT, seed=0)
        questions = encode_statements(self.tokenizer, format_test_statements(facts))

        def measure(lr: float) -> Measurement:
            return {"recall": measure_recall(self.train_baseline(method, facts, lr, seed=0)[0], questions)}

        return {
            lr: self.get_measurement(f"tuning {method} {lr}", functools.partial(measure, lr))["recall"]
            for lr in LEARNING_RATES[method]
        }

    def measure_baseline(self, method: str, seed: int) -> Measurement:
        recalls = self.tune_baseline(method.removesuffix(" with replay"))
        lr = max(recalls, key=recalls.get)

        def measure() -> Measurement:
            model, costs = self.train_baseline(method, generate_facts(PEOPLE, FACT_COUNT, seed), lr, seed)
            return self.evaluate(model, seed) | costs

        return self.get_measurement(f"{method} {lr} seed {seed}", measure)

    def measure_peerage(self, form: str, seed: int) -> Measurement:
        def measure() -> Measurement:
            facts = generate_facts(PEOPLE, FACT_COUNT, seed)
            with tempfile.TemporaryDirectory() as directory:
                costs = run_finetune(self.model_name, form, facts, seed, out := Path(directory, "out"))
                model = load_graft(self.load_base(), out)
                if form.startswith("chat"):
                    return {"recall": measure_chat_recall(model, self.tokenizer, facts)} | costs
                return self.evaluate(model, seed) | costs

        return self.get_measurement(f"peerage {form} seed {seed}", measure)

    def measure_batches(self, seed: int) -> Measurement:
        def measure() -> Measurement:
            batches = split_batches(generate_facts(PEOPLE, BATCH_COUNT * FACT_COUNT, seed))
            with tempfile.TemporaryDirectory() as directory:
                outputs = [Path(directory, str(index)) for index in range(BATCH_COUNT)]
                for source, out, batch in zip([self.model_name, *outputs], outputs, batches, strict=False):
                    costs = run_finetune(source, "records", batch, seed, out)
                recalls = [
                    measure_recall(
                        load_graft(self.load_base(), outputs[output_index]),
                        encode_statements(self.tokenizer, format_test_statements(batches[batch_index])),
                    )
                    for output_index, batch_index in ((0, 0), (-1, 0), (-1, -1))
                ]
            return dict(zip(BATCH_RECALL_NAMES, recalls, strict=True)) | {"MB": costs["MB"]}

        return self.get_measurement(f"peerage batches seed {seed}", measure)

    def measure_cost(self, fact_count: int) -> Measurement:
        def measure() -> Measurement:
            with tempfile.TemporaryDirectory() as directory:
                facts = generate_facts(PEOPLE, fact_count, seed=0)
                return run_finetune(self.model_name, "plain text", facts, 0, Path(directory, "out"))

        return self.get_measurement(f"peerage cost of {fact_count}", measure)


def format_cells(measure: Callable[[int], Measurement], formats: dict[str, str]) -> list[str]:
    """Return the mean over the seeds of each figure, and for the recall each seed's value."""
    measurements, cells = [measure(seed) for seed in SEEDS], []
    for name, template in formats.items():
        values = [measurement[name] for measurement in measurements if name in measurement]
        values = values if name == "recall" or not values else [statistics.mean(values)]
        cells.append(", ".join(map(template.format, values)) or "–")
    return cells


def record_comparison(benchmark: Benchmark) -> None:
    forms = [form for form in INPUTS if not form.startswith("chat") or benchmark.tokenizer.chat_template]
    measures = {f"peerage, {form}": functools.partial(benchmark.measure_peerage, form) for form in forms}
    measures |= {method: functools.partial(benchmark.measure_baseline, method) for method in BASELINES}
    rows = [[name, *format_cells(measure, FORMATS)] for name, measure in measures.items()]
    record_table(f"Facts on {benchmark.label}", [["", *FORMATS], *rows])


def record_summaries(benchmarks: Sequence[Benchmark]) -> None:
    rows = [
        [f"{benchmark.label}, {method}", ", ".join(f"{value:.0%} at {lr:g}" for lr, value in recalls.items())]
        for benchmark in benchmarks
        for method in LEARNING_RATES
        if (recalls := benchmark.tune_baseline(method))
    ]
    record_table("Baseline learning rates", [["", "recall on the tuning facts"], *rows])

    formats = dict.fromkeys(BATCH_RECALL_NAMES, FORMATS["recall"]) | {"MB": FORMATS["MB"]}
    rows = [
        [benchmark.label, *(template.format(measurement[name]) for name, template in formats.items())]
        for benchmark in benchmarks
        if (measurement := benchmark.measure_batches(SEEDS[0]))
    ]
    record_table(f"Adding facts in {BATCH_COUNT} batches of {FACT_COUNT}", [["", *formats], *rows])

    rows = [
        [f"{benchmark.label}, {count} facts", f"{costs['seconds']:,.0f}", f"{costs['MB']:,.1f}"]
        for benchmark in benchmarks
        for count in (SMALL_FACT_COUNT, 10 * SMALL_FACT_COUNT)
        if (costs := benchmark.measure_cost(count))
    ]
    record_table("Cost of finetune on plain text", [["", "seconds", "MB"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", type=Path, required=True, help="general text for measuring forgetting")
    parser.add_argument("--out", type=Path, default=Path("runs/facts-benchmark"), help="output directory")
    arguments = parser.parse_args()
    retain_freed_memory()
    benchmarks = [Benchmark(name, arguments.held_out, arguments.out) for name in MODELS]
    for benchmark in benchmarks:
        record_comparison(benchmark)
    record_summaries(benchmarks)


if __name__ == "__main__":
    main()
