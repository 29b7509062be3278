"""Decode tokens/sec at batch size 1 with and without prompt lookup, on five tasks."""

import inspect
import statistics
import textwrap
from dataclasses import dataclass
from typing import Literal

import torch

from nanogqa import configurator, load

PASSAGE = inspect.getdoc(textwrap.TextWrapper.wrap), inspect.getdoc(textwrap.dedent)
TASKS = {
    "quoting": "Repeat this text exactly:\n\n" + " ".join(" ".join(map(str, PASSAGE)).split()),
    "editing": "Rename `data` to `values` in this function, and show all of it:\n\n"
    + inspect.getsource(statistics.median),
    "story": "Write a story about a lighthouse keeper.",
    "explanation": "Explain how vaccines work.",
    "letter": "Write a letter to a landlord about a broken heater.",
}


@dataclass
class LookupBenchmark:
    """python -m benchmarks.lookup [--key=value ...]"""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a chat model
    weights: Literal["float", "int8", "int4"] = "int8"  # as in sample.py
    temperature: float = 0.8  # sample.py's default
    rounds: int = 8  # each with another seed


def main(overrides: configurator.Settings) -> None:
    config = LookupBenchmark(**overrides)
    models = {
        lookup: load(config.model, "cpu", weights=config.weights, lookup=lookup)[0]
        for lookup in (False, True)
    }
    for task, prompt in TASKS.items():
        seconds = dict.fromkeys(models, 0.0)
        token_count = 0
        has_same_tokens = True
        for seed in range(config.rounds):
            tokens = {}
            for lookup, model in models.items():
                torch.manual_seed(seed)
                completion = model.start(
                    [prompt], max_new_tokens=200, temperature=config.temperature, chat=True
                )
                for _ in completion.iterate_steps():
                    pass
                report = completion.build_report()
                tokens[lookup] = report.tokens[0]
                seconds[lookup] += len(tokens[lookup]) / report.decode_tokens_per_s
            token_count += len(tokens[False])
            has_same_tokens &= tokens[False] == tokens[True]
        baseline_rate = token_count / seconds[False]
        lookup_rate = token_count / seconds[True]
        print(
            f"{task}: {baseline_rate:.1f} to {lookup_rate:.1f}, "
            f"{lookup_rate / baseline_rate:.2f}x; same text: {has_same_tokens}"
        )


if __name__ == "__main__":
    configurator.run_command(main, LookupBenchmark)
