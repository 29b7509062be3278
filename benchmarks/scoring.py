"""score_continuations beside lm-evaluation-harness's transformers backend, on a CPU in float32.

python -m benchmarks.scoring --init_from=distilbert/distilgpt2
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from nanogqa import configurator, load
from nanogqa.utils.console import format_markdown_table

type Pairs = list[tuple[str, str]]


@dataclass
class ScoringConfig:
    """Time score_continuations and HFLM.loglikelihood on the same requests."""

    init_from: str = "distilbert/distilgpt2"  # a hub id or its directory
    examples: int = 40  # contexts in each workload


def build_workloads(example_count: int) -> dict[str, Pairs]:
    """Contexts of 20 to 60 words of Python's language reference."""
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    rng = random.Random(0)

    def sample_text(min_length: int, max_length: int) -> str:
        start = rng.randrange(len(words) - max_length)
        return " ".join(words[start : start + rng.randint(min_length, max_length)])

    contexts = [sample_text(20, 60) for _ in range(example_count)]
    return {
        "Four endings of 5 to 20 words": [
            (context, " " + sample_text(5, 20)) for context in contexts for _ in range(4)
        ],
        "Four letters": [(context, f" {letter}") for context in contexts for letter in "ABCD"],
        "One word": [(context, " " + sample_text(1, 1)) for context in contexts],
    }


def measure_cpu_seconds(score: Callable[[], list[float]]) -> tuple[float, list[float]]:
    start_time = time.process_time()
    scores = score()
    return time.process_time() - start_time, scores


def score_with_harness(backend: HFLM, pairs: Pairs, batch_size: int) -> list[float]:
    backend.batch_size_per_gpu = batch_size
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    return [log_prob for log_prob, _ in backend.loglikelihood(requests, disable_tqdm=True)]


def main(overrides: configurator.Settings) -> None:
    config = ScoringConfig(**overrides)
    model, _ = load(config.init_from, "cpu")
    model.score_continuations([("Select and", " verify the engine")])
    backend = HFLM(config.init_from, device="cpu", dtype="float32")
    rows = []
    for name, pairs in build_workloads(config.examples).items():
        seconds, scores = measure_cpu_seconds(partial(model.score_continuations, pairs))
        row = {"Continuations": name, "nanogqa": f"{seconds:.1f} s"}
        for batch_size in (1, 16):
            seconds, expected = measure_cpu_seconds(
                partial(score_with_harness, backend, pairs, batch_size)
            )
            row[f"Harness, batch size {batch_size}"] = f"{seconds:.1f} s"
        difference = max(abs(a - b) for a, b in zip(scores, expected, strict=True))
        rows.append(row | {"Largest difference": f"{difference:.1e}"})
    print(format_markdown_table(rows))


if __name__ == "__main__":
    configurator.run_command(main, ScoringConfig)
