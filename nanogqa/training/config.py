"""The type of `cfg` in this package, which cannot import train.py."""

from typing import Literal, Protocol

from nanogqa.conversion.pooling import Pool


class RunConfig(Protocol):
    """The fields of train.TrainConfig that this package reads. They are documented there."""

    out_dir: str
    init_from: str
    pool: Pool
    fit_iters: int | None
    distill_tokens: int | None
    distill: float | None
    seed: int
    dataset: str
    tokenizer: str
    text_key: str | None
    batch_size: int
    block_size: int
    max_iters: int
    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    muon_lr: float | None
    embedding_lr_scale: float
    muon_momentum: float | None
    weight_decay: float
    beta1: float
    beta2: float
    eval_iters: int
    eval_only: bool
    always_save_checkpoint: bool
    wandb_log: bool
    wandb_project: str
    wandb_run_name: str | None
    dtype: Literal["float32", "bfloat16", "float16"] | None
    compile: bool | None
    shard: bool
    recompute: bool | None

    @property
    def global_batch_size(self) -> int: ...


def count_planned_tokens(cfg: RunConfig) -> int:
    """The length of the training stream up to the last step. batch_warmup skips part of it."""
    return 0 if cfg.eval_only else cfg.max_iters * cfg.global_batch_size * cfg.block_size
