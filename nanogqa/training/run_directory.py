"""The output of a run, as train.py sees it: every rank calls it, and only rank 0 writes."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

import torch

from nanogqa.formats.checkpoint import Checkpoint, TrainState
from nanogqa.formats.sources import extract_weights
from nanogqa.model import GPT, GPTConfig
from nanogqa.training.checkpoint_manager import CheckpointManager
from nanogqa.training.config import RunConfig
from nanogqa.training.data import Dataset
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.init_from import RunInit
from nanogqa.training.metrics import (
    MetricsRecord,
    append_metrics,
    open_wandb_run,
    plot_losses,
    truncate_metrics,
)
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.training.sharding import gather_state_dict
from nanogqa.training.validation import check_finite

PLOT_INTERVAL_SECONDS = 60


class RunDirectory(ExitStack):
    """A context that holds the lock on cfg.out_dir and the wandb run."""

    def __init__(
        self,
        cfg: RunConfig,
        model_config: GPTConfig,
        init: RunInit,
        data: Dataset | None,
        distributed: DistributedContext,
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.model_config = model_config
        self.init = init
        self.data = data
        self.distributed = distributed
        self.path = Path(cfg.out_dir)
        self.checkpoints = CheckpointManager(self.path)
        self.log_to_wandb: Callable[[MetricsRecord], None] | None = None
        self.last_plot_time = time.monotonic()

    def __enter__(self) -> Self:
        self.distributed.run_on_rank_zero(self.open_outputs)
        return self

    def open_outputs(self) -> None:
        with ExitStack() as stack:
            if not self.cfg.eval_only:
                stack.enter_context(self.checkpoints.lock_directory())
                if self.init.train_state or self.init.is_pooled_model_saved:
                    # Later steps are logged again, and so is an interrupted conversion's step 0.
                    last_step = self.init.start_step if self.init.train_state else -1
                    truncate_metrics(self.path, last_step)
                    self.checkpoints.restore_best_loss()
                else:
                    self.checkpoints.stage_new_run()
            if self.cfg.wandb_log:
                settings = asdict(self.model_config) | vars(self.cfg)
                wandb_run = open_wandb_run(self.cfg, self.init.run_id, settings)
                self.log_to_wandb = stack.enter_context(wandb_run)
            self.push(stack.pop_all())

    def log_metrics(self, **record: object) -> None:
        def write_record() -> None:
            self.checkpoints.check_write()
            append_metrics(self.checkpoints.write_directory, record)
            if self.log_to_wandb:
                self.log_to_wandb(record)

        self.distributed.run_on_rank_zero(write_record)

    def add_run_state(self, checkpoint: Checkpoint) -> Checkpoint:
        """A copy with all that resuming needs, except the optimizer's and the scaler's state."""
        init = self.init
        train_state = TrainState(
            optimizer={},
            scaler={},
            data=self.data.corpus.fingerprint if self.data else "",
            command=dict(init.command),
            run_id=init.run_id,
            teacher=init.teacher,
        )
        return replace(
            checkpoint,
            settings=dict(vars(self.cfg)),
            fine_tune=init.has_fine_tune_lr,
            origin=init.source.origin if init.source else None,
            edits=init.legacy_edits,
            progress=train_state,
        )

    def save_checkpoint(
        self,
        model: GPT,
        optimizer: MuonAdamW,
        scaler: torch.GradScaler,
        step: int,
        val_loss: float | None,
        is_final: bool,
    ) -> None:
        """Write ckpt.pt, and best.pt if `val_loss` is the lowest so far. Refuses NaN weights.

        Unless `is_final`, the files may be written in the background. The next call of this method
        or of `log_metrics` then raises any error.
        """
        assert self.data
        check_finite(torch.nn.utils.get_total_norm(model.parameters()).item(), step)
        weights = gather_state_dict(model)
        tokenizer = self.data.corpus.tokenizer
        checkpoint = self.add_run_state(
            Checkpoint(model.config, weights, tokenizer, step, val_loss)
        )
        assert checkpoint.progress
        checkpoint.progress.optimizer = optimizer.gather_full_state() if step else {}
        checkpoint.progress.scaler = scaler.state_dict()

        def write_files() -> None:
            only_if_best = not (self.cfg.always_save_checkpoint or is_final)
            self.checkpoints.save(checkpoint, only_if_best, may_defer=not is_final)
            if is_final or time.monotonic() - self.last_plot_time > PLOT_INTERVAL_SECONDS:
                plot_losses(self.path)
                self.last_plot_time = time.monotonic()

        self.distributed.run_on_rank_zero(write_files)

    def save_source(self) -> None:
        """Save the source's weights as step 0, for max_iters=0 without a dataset."""

        def write_files() -> None:
            source = self.init.source
            assert source
            checkpoint = replace(extract_weights(source), config=self.model_config, iter=0)
            self.checkpoints.save(self.add_run_state(checkpoint))

        if not self.init.train_state:  # a resumed run has saved them already
            self.distributed.run_on_rank_zero(write_files)
