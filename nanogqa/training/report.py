"""The one-line comparison with the source that ends a conversion, and then its distillation."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nanogqa.evaluation import quality
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.inference.loading import load
from nanogqa.inference.text_model import TextModel
from nanogqa.training.config import RunConfig
from nanogqa.training.data import Dataset
from nanogqa.training.run_directory import RunDirectory
from nanogqa.utils import hardware
from nanogqa.utils.console import print_result
from nanogqa.utils.sizes import count_parameters

REPORT_TOKEN_COUNT = 1024


class SourceComparison:
    """For rank 0 only."""

    def __init__(self, source: Checkpoint, run: RunDirectory, dtype: torch.dtype) -> None:
        self.dtype = dtype
        required_bytes = 1.5 * dtype.itemsize * count_parameters(source.config)
        self.device = hardware.select_device_for_size(run.distributed.device, required_bytes)
        self.eval_set = build_eval_set(source, run.cfg, run.data)

    def load_model(self, checkpoint: Checkpoint | Path) -> TextModel:
        hardware.return_freed_memory()
        is_cuda = self.device.type == "cuda"
        dtype_name = str(self.dtype).removeprefix("torch.") if is_cuda else None
        return load(checkpoint, str(self.device), dtype_name)[0]

    def print_summary(
        self, label: str, outputs: quality.EvalOutputs, source_outputs: quality.EvalOutputs
    ) -> None:
        result = quality.compare_outputs(outputs, source_outputs)
        print_result(
            f"{label}: loss {result.loss - result.source_loss:+.3f} nats on "
            f"{self.eval_set.text_name}, KL {result.kl:.3f}, "
            f"top-1 agreement {result.agreement:.0%}, "
            f"recall {result.recall:.2f} (source {result.source_recall:.2f})"
        )


def build_eval_set(source: Checkpoint, cfg: RunConfig, data: Dataset | None) -> quality.EvalSet:
    tokenizer = source.tokenizer
    split = data.val if data and cfg.dataset and tokenizer.kind == "char" else None
    sequence_count = max(2, REPORT_TOKEN_COUNT // cfg.block_size)
    return quality.build_eval_set(
        tokenizer, split, sequence_count, cfg.block_size, trials=1, source=source
    )


@contextmanager
def report_distillation_on_exit(run: RunDirectory, dtype: torch.dtype) -> Iterator[None]:
    """Compare a finished run with its teacher, once the training state no longer takes memory."""

    def compare_with_teacher() -> None:
        assert run.init.teacher
        comparison = SourceComparison(run.init.teacher, run, dtype)
        teacher_outputs, outputs = (
            quality.evaluate_model(comparison.load_model(checkpoint), comparison.eval_set)
            for checkpoint in (run.init.teacher, run.path)
        )
        comparison.print_summary("after distillation", outputs, teacher_outputs)

    yield
    if not run.cfg.eval_only:
        run.distributed.run_on_rank_zero(compare_with_teacher)
