"""Quantization error of nanogqa and of llama.cpp's Q8_0 and Q4_0, on the same text windows."""

import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.native_peers import BatchEntry, LlamaCpp, write_ggufs
from nanogqa import configurator, load
from nanogqa.corpus.batches import Split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.evaluation import quality
from nanogqa.formats.sources import load_checkpoint
from nanogqa.utils import hardware


@dataclass
class QuantizationBenchmark:
    """python -m benchmarks.quantisation --text=wikitext2-valid.txt [--key=value ...]"""

    text: str = "shakespeare"  # a dataset, whose validation split is scored
    model: str = "HuggingFaceTB/SmolLM2-135M"  # any source
    windows: int = 16  # evenly spaced over the split
    length: int = 512  # tokens per window
    trials: int = 2  # of each recall task, for the float model and the 8-bit cache
    peers_dir: str | None = None  # keeps this model's GGUF files for another run


def evaluate_llama_cpp(path: Path, windows: Tensor) -> quality.EvalOutputs:
    model = LlamaCpp(path, flash_attention=True)
    log_probs = []
    losses = []
    for window in windows:
        entries = [BatchEntry(token, [0], pos) for pos, token in enumerate(window[:-1].tolist())]
        with model.open_context(len(entries), 1, False):
            log_p = torch.from_numpy(model.compute_logits(entries, len(entries))).log_softmax(-1)
        losses.append(F.nll_loss(log_p, window[1:]).item())
        log_probs.append(log_p.half())
    return quality.EvalOutputs(mean(losses), log_probs, torch.cat(log_probs).argmax(-1), {})


def main(overrides: configurator.Settings) -> None:
    config = QuantizationBenchmark(**overrides)
    hardware.keep_freed_memory()
    tokenizer = load_checkpoint(config.model).tokenizer
    split = Split(prepare_corpus(config.text, tokenizer.spec), "val", config.length)
    eval_set = quality.build_eval_set(
        tokenizer, split, config.windows, config.length, config.trials
    )
    source_outputs = quality.evaluate_model(load(config.model, "cpu")[0], eval_set)
    print(f"{config.model}: loss {source_outputs.loss:.4f}\n")
    print("| Format | Added loss | KL | Agreement | Recall (float) |\n" + "| --- " * 5 + "|")

    def print_row(label: str, outputs: quality.EvalOutputs) -> None:
        result = quality.compare_outputs(outputs, source_outputs)
        cells = [
            label,
            f"{result.loss - result.source_loss:+.4f}",
            f"{result.kl:.4f}",
            f"{result.agreement:.1%}",
            f"{result.recall:.3f} ({result.source_recall:.3f})" if outputs.recall else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    loss_only_set = quality.EvalSet(eval_set.windows, [])
    for weights in ("int8", "int4"):
        model, _ = load(config.model, "cpu", weights=weights)
        print_row(f"nanogqa {weights}", quality.evaluate_model(model, loss_only_set))
    model, _ = load(config.model, "cpu", cache="int8")
    print_row("nanogqa, 8-bit cache", quality.evaluate_model(model, eval_set))
    if not find_spec("llama_cpp"):
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = write_ggufs(config.model, Path(config.peers_dir or temporary_directory))
        for name, path in paths.items():
            print_row(f"llama.cpp {name}", evaluate_llama_cpp(path, eval_set.windows))


if __name__ == "__main__":
    configurator.run_command(main, QuantizationBenchmark)
