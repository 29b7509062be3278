"""Loss, KL divergence, top-1 agreement and recall of a model, compared with its source.

The two models are evaluated separately on one EvalSet, so only one is in memory at a time.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import mean

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from nanogqa.corpus.batches import Split
from nanogqa.evaluation.default_text import build_default_windows
from nanogqa.evaluation.recall import RecallTask, build_recall_tasks
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.inference.fast_model import FastGPT
from nanogqa.tokenizer import Tokenizer
from nanogqa.utils import hardware


@dataclass
class EvalSet:
    windows: Tensor  # (window count, length + 1)
    recall_tasks: list[RecallTask]
    text_name: str = ""  # the origin of the windows, for reports
    targets: Tensor | None = None  # (window count, length), negative if not scored; None: all are

    def get_targets(self) -> Tensor:
        return self.windows[:, 1:] if self.targets is None else self.targets

    def count_targets(self) -> int:
        return int((self.get_targets() >= 0).sum())


@dataclass
class EvalOutputs:
    loss: float
    log_probs: list[Tensor]  # (target count, vocab_size) for each window, in float16
    top_tokens: Tensor  # the top-1 token for each target
    recall: dict[tuple[str, int], float]  # by test and distance


@dataclass
class RecallComparison:
    test: str
    distance: int
    recall: float
    source_recall: float


@dataclass
class Comparison:
    """docs/converting.md explains each field."""

    loss: float
    source_loss: float
    kl: float
    agreement: float
    recall: float
    source_recall: float
    recall_by_distance: list[RecallComparison]


def build_eval_set(
    tokenizer: Tokenizer,
    text: Split | None,
    windows: int,
    length: int,
    trials: int,
    source: Checkpoint | None = None,
) -> EvalSet:
    """Select `windows` of `text`, or else of the default text, and `trials` of each recall task.

    `source` generates the default text if the tokenizer cannot represent the reference text.
    """
    if text is None:
        tokens, text_name = build_default_windows(tokenizer, source, windows, length)
        return EvalSet(tokens, build_recall_tasks(tokenizer, tokens, length, trials), text_name)
    x, y = text.get_batch(text.get_eval_offsets(windows), torch.device("cpu"))
    tokens = torch.cat([x, y[:, -1:].clamp(min=0)], dim=1)
    recall_tasks = build_recall_tasks(tokenizer, text.get_unpadded_windows(windows), length, trials)
    return EvalSet(tokens, recall_tasks, "the validation split", y)


def score_recall_task(model: FastGPT, task: RecallTask) -> float:
    """The top-1 accuracy on a copied span, or 1 if the whole passkey is correct and 0 if not."""
    tokens = torch.tensor(task.tokens)
    positions = torch.tensor(task.scored_positions)
    predictions = model.score_tokens(tokens[:-1])[positions - 1].argmax(-1).cpu()
    is_correct = predictions == tokens[positions]
    return float(is_correct.all() if task.test == "passkey" else is_correct.float().mean())


def evaluate_model(model: FastGPT, eval_set: EvalSet) -> EvalOutputs:
    """Keys and values pass through the KV cache, so the results include its quantization error."""
    log_prob_bytes = 2 * eval_set.count_targets() * model.config.vocab_size
    hardware.require_memory(torch.device("cpu"), "Lower --windows.", predictions=2 * log_prob_bytes)
    loss_sum = 0.0
    log_probs = []
    top_tokens = []
    scores: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    total = len(eval_set.windows) + len(eval_set.recall_tasks)
    with tqdm(desc="scoring", total=total, leave=False) as progress:
        for window, targets in zip(eval_set.windows, eval_set.get_targets(), strict=True):
            (positions,) = torch.where(targets >= 0)
            logits = model.score_tokens(window[: int(positions[-1]) + 1])  # without the padding
            window_log_probs = logits[positions].log_softmax(-1).cpu()
            loss_sum += F.nll_loss(window_log_probs, targets[positions], reduction="sum").item()
            log_probs.append(window_log_probs.half())
            top_tokens.append(window_log_probs.argmax(-1))
            progress.update()
        for task in eval_set.recall_tasks:
            scores[task.test, task.distance].append(score_recall_task(model, task))
            progress.update()
    recall = {key: mean(values) for key, values in sorted(scores.items())}
    return EvalOutputs(
        loss_sum / eval_set.count_targets(), log_probs, torch.cat(top_tokens), recall
    )


def compare_outputs(outputs: EvalOutputs, source: EvalOutputs) -> Comparison:
    divergence_sum = 0.0
    for log_q, log_p in zip(outputs.log_probs, source.log_probs, strict=True):
        # Normalize again, because rounding to float16 changed the sums.
        log_q = log_q.float().log_softmax(-1)
        log_p = log_p.float().log_softmax(-1)
        divergence_sum += F.kl_div(log_q, log_p, reduction="sum", log_target=True).item()
    return Comparison(
        loss=outputs.loss,
        source_loss=source.loss,
        kl=max(0.0, divergence_sum / len(outputs.top_tokens)),
        agreement=(outputs.top_tokens == source.top_tokens).float().mean().item(),
        recall=mean(outputs.recall.values() or [0.0]),
        source_recall=mean(source.recall.values() or [0.0]),
        recall_by_distance=[
            RecallComparison(test, distance, recall, source.recall[test, distance])
            for (test, distance), recall in outputs.recall.items()
        ],
    )
