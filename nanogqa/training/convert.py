"""Step 0 of a run that lowers n_kv_head: pool the source's K/V heads, save, and report the loss."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nanogqa.conversion.pooling import Pooling
from nanogqa.conversion.resume_state import remove_resume_states
from nanogqa.evaluation import quality
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import CONVERSION_MARKER, extract_weights, read_checkpoint
from nanogqa.training.config import RunConfig
from nanogqa.training.data import Dataset
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.estimate import log_estimates
from nanogqa.training.init_from import RunInit
from nanogqa.training.plan import RunPlan
from nanogqa.training.report import SourceComparison
from nanogqa.training.run_directory import RunDirectory
from nanogqa.training.validation import evaluate_loss
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message, print_result
from nanogqa.utils.files import atomic_write


@dataclass
class Conversion:
    """For rank 0 only."""

    cfg: RunConfig
    plan: RunPlan
    init: RunInit
    data: Dataset | None
    run: RunDirectory

    def __post_init__(self) -> None:
        assert self.init.source
        self.source = self.init.source
        self.source_name = self.cfg.init_from
        self.device = self.run.distributed.device
        self.latest_path = self.run.path / "ckpt.pt"
        # Built first, so that an error in its text precedes the slow part.
        self.comparison = SourceComparison(self.source, self.run, self.plan.dtype)

    def convert_source(self) -> RunInit:
        hardware.keep_freed_memory()
        pooled = self.load_pooled_model() if self.init.is_pooled_model_saved else self.pool_heads()
        self.report_quality(pooled)
        self.init.source = pooled
        self.init.train_state = pooled.progress
        return self.init

    def load_pooled_model(self) -> Checkpoint:
        pooled = read_checkpoint(self.latest_path)
        assert pooled.progress
        self.init.teacher = pooled.progress.teacher
        log_message(f"Resuming the conversion in {self.run.path}, whose pooled model is saved.")
        return pooled

    def pool_heads(self) -> Checkpoint:
        """The result is saved before it is evaluated, so an interruption then loses nothing."""
        cfg = self.cfg
        source = self.source
        with tempfile.TemporaryDirectory() as temporary_directory:
            pooling = Pooling(
                source,
                self.run.model_config.n_kv_head,
                cfg.pool,
                cfg.fit_iters,
                cfg.seed,
                cfg.block_size,
                self.data.train if self.data else None,
                self.device,
                self.plan.dtype,
                Path(temporary_directory) if cfg.eval_only else self.run.path,
            )
            log_estimates(cfg, self.plan, source, self.device, pooling)
            pooled = pooling.run()
        if cfg.distill and cfg.max_iters and not (cfg.eval_only or self.init.teacher):
            self.init.teacher = extract_weights(source)
        pooled = self.run.add_run_state(pooled)
        if not cfg.eval_only:
            self.save_pooled_model(pooled, pooling.source_digest)
            pooled.weights = read_checkpoint(self.latest_path).weights  # memory-mapped
        return pooled

    def save_pooled_model(self, pooled: Checkpoint, source_digest: str) -> None:
        """Write step 0, and the CONVERSION_MARKER with which the same command resumes from it."""
        directory = self.run.path
        self.run.checkpoints.save(pooled)
        archive_directory = self.run.checkpoints.archive_directory
        for name in ("", "best.pt", "ckpt.pt"):  # a source in out_dir has just been archived
            if (
                archive_directory
                and Path(self.source_name).resolve() == (directory / name).resolve()
            ):
                self.source_name = str(archive_directory / name)
        marker = {"source": self.source_name, "source_digest": source_digest}
        with atomic_write(directory / CONVERSION_MARKER) as file:
            file.write(json.dumps(marker).encode())
        remove_resume_states(directory)
        log_message(f"Saved {directory} with {pooled.config.n_kv_head} K/V heads.")

    def evaluate_checkpoint(
        self, checkpoint: Checkpoint | Path
    ) -> tuple[float | None, quality.EvalOutputs]:
        """The validation loss if there is a dataset, and the outputs for the comparison."""
        model = self.comparison.load_model(checkpoint)
        val_loss = None
        if self.data:
            single_rank = DistributedContext()
            val_loss = evaluate_loss(model, self.data.val, self.plan, single_rank)
        return val_loss, quality.evaluate_model(model, self.comparison.eval_set)

    def report_quality(self, pooled: Checkpoint) -> None:
        """Print how `pooled` compares with the source, and record its validation loss."""
        cfg = self.cfg
        source_loss, source_outputs = self.evaluate_checkpoint(self.source)
        saved_model = pooled if cfg.eval_only else self.latest_path
        pooled.val_loss, pooled_outputs = self.evaluate_checkpoint(saved_model)
        if self.data:
            print_result(f"before pooling: val loss {source_loss:.4f}")
            print_result(f"after pooling ({cfg.pool}): val loss {pooled.val_loss:.4f}")
            losses = {"val_loss": pooled.val_loss, "source_val_loss": source_loss}
            if cfg.eval_only:
                self.run.log_metrics(iter=0, **losses, eval_only=True, dataset=cfg.dataset)
            else:
                self.run.log_metrics(iter=0, **losses)
                self.run.checkpoints.save(pooled)
        self.comparison.print_summary("against the source", pooled_outputs, source_outputs)
        log_message(
            f"For more: nanogqa compare --init_from={self.run.path} --source={self.source_name}"
        )


def convert(
    cfg: RunConfig,
    plan: RunPlan,
    init: RunInit,
    data: Dataset | None,
    run: RunDirectory,
    distributed: DistributedContext,
) -> None:
    """Convert on rank 0, and update every rank's `init` as if it resumed from the pooled model."""
    converted_init = distributed.run_on_rank_zero(
        lambda: Conversion(cfg, plan, init, data, run).convert_source()
    )
    vars(init).update(vars(converted_init))
