"""Train a GPT with any number of K/V heads: from scratch, resumed, or from a trained source model.

    python train.py config/gqa8_shakespeare.py
    python train.py --init_from=resume --out_dir=out/gqa8_shakespeare
    python train.py --init_from=gpt2 --n_kv_head=4 --dataset=my.txt
    torchrun --standalone --nproc_per_node=8 train.py config/gqa_124m.py

A source is fine-tuned. If n_kv_head is below the source's, it is first converted: its K/V heads are
pooled, and training then distills the source (the teacher) into the pooled model.
Under torchrun, every rank runs this whole file. Only rank 0 prints and writes to out_dir.
"""

import nanogqa.utils.startup  # noqa: F401 (speeds up the import of torch)

# isort: split
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.nn.parallel import DistributedDataParallel as DDP

from nanogqa import training
from nanogqa.configurator import Settings, build_config, run_command
from nanogqa.model import GPTConfig
from nanogqa.utils.console import log_message, print_result


@dataclass
class TrainConfig:
    """Train a model: train.py [preset] [--key=value ...]"""

    # the run
    out_dir: str = "out/default"  # the run directory; with a preset, out/<its name>
    init_from: str = "scratch"  # or resume, or a source: a run, a checkpoint, gpt2*, a hub id
    pool: training.Pool = "fit"  # fit (to the source's outputs), mean, first or random K/V heads
    fit_iters: int | None = None  # pool=fit's steps for each layer; auto: 240 at width 768
    distill_tokens: int | None = None  # distill for so many tokens; auto: by GPU, or 0 on a CPU
    teacher: str | None = None  # a model to distill from; if unset, the source of a conversion
    distill: float | None = None  # the teacher's weight in the targets; auto: 1, 0.5 to uptrain
    seed: int = 1337  # of weights, batches and dropout
    # the data
    dataset: str = "shakespeare"  # a name from data/, or a file or directory
    tokenizer: str = "char"  # char, gpt2, a tokenizer.json or a hub id; a source has its own
    text_key: str | None = None  # the field or column that holds a record's text
    batch_size: int = 16  # the maximum number of sequences in one forward pass
    gradient_accumulation_steps: int = 1  # times batch_size: sequences per step, over all ranks
    batch_warmup: float = 0.0  # this share of the steps takes a quarter, then half, of them
    block_size: int = 128  # of training sequences; a source keeps its own context length
    # the model. Every other field of GPTConfig is a key too
    n_layer: int = 4  # blocks
    n_head: int = 8  # query heads
    n_kv_head: int | None = None  # K/V heads: any divisor of n_head; auto: n_head, or the source's
    n_embd: int = 128  # width
    n_hidden: int | None = None  # the MLP's width; auto: 4 n_embd for gpt2, 8/3 for llama
    tie_embeddings: bool | None = None  # one input and output embedding; auto: for gpt2 only
    dropout: float = 0.0  # the dropout probability
    # the optimizer
    max_iters: int = 1000  # steps; 0 loads or converts, evaluates and saves
    optimizer: Literal["muon", "adamw"] = "muon"  # muon: AdamW for embeddings and norms
    learning_rate: float = 6e-3  # AdamW's peak lr; it also scales muon_lr
    muon_lr: float | None = None  # Muon's peak lr; auto: 0.03, in proportion to learning_rate
    embedding_lr_scale: float = 5.0  # an untied input embedding's lr, over learning_rate
    muon_momentum: float | None = None  # auto: 0.8 up to 1,000 steps, and 0.9 for longer runs
    decay_lr: bool = True  # warmup, constant lr, then linear decay; False: constant lr
    warmup_iters: int | None = None  # auto: 2% of lr_decay_iters
    lr_decay_iters: int | None = None  # the step that reaches min_lr; auto: max_iters
    min_lr: float = 0.0  # AdamW's final lr
    weight_decay: float = 0.1  # of all matrices, multiplied by AdamW's lr
    beta1: float = 0.9  # AdamW's first-moment decay
    beta2: float = 0.95  # AdamW's second-moment decay
    grad_clip: float = 1.0  # the largest gradient norm; 0: off
    # evaluation and logging
    eval_interval: int = 250  # steps between evaluations, which are also the saves
    eval_iters: int = 20  # batches to evaluate; 0: the whole validation split
    eval_only: bool = False  # evaluate and stop, saving nothing
    log_interval: int = 10  # steps between training losses
    always_save_checkpoint: bool = True  # False: only at a new best loss, a signal and the end
    wandb_log: bool = False  # also log the metrics to Weights & Biases
    wandb_project: str = "nanogqa"  # the W&B project
    wandb_run_name: str | None = None  # the W&B run name
    # the system
    device: str | None = None  # cuda, cuda:N, mps or cpu; auto: the first that is available
    dtype: Literal["float32", "bfloat16", "float16"] | None = None  # auto: 16 bits if native
    compile: bool | None = None  # torch.compile; auto: for runs of several minutes or more
    shard: bool = False  # shard the weights across the ranks with FSDP, instead of DDP
    recompute: bool | None = None  # activation checkpointing; auto: for large models on a CPU
    backend: Literal["nccl", "gloo"] | None = None  # auto: nccl on CUDA, otherwise gloo

    def __post_init__(self) -> None:
        if self.muon_momentum is None:
            self.muon_momentum = 0.8 if self.schedule_length <= 1000 else 0.9
        for key in ("batch_size", "gradient_accumulation_steps", "eval_interval", "log_interval"):
            if getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 1, not {getattr(self, key)}")
        for key in ("dropout", "beta1", "beta2", "muon_momentum", "batch_warmup"):
            if getattr(self, key) >= 1:
                raise ValueError(f"{key} must be below 1, not {getattr(self, key)}")
        for key in ("n_kv_head", "block_size", "learning_rate", "embedding_lr_scale"):
            if getattr(self, key) == 0:
                raise ValueError(f"{key} must be above 0")
        if self.global_batch_size > 2**20:
            raise ValueError("batch_size x gradient_accumulation_steps must be at most 1,048,576")
        if self.muon_lr is None:
            self.muon_lr = 0.03 * (self.learning_rate / TrainConfig.learning_rate)
        if self.distill is None and self.distill_tokens:
            self.distill = 1.0
        elif self.distill is None:
            self.distill = 0.5 if self.pool == "fit" or self.teacher else 0.0
        if self.distill == 0 and (self.distill_tokens or self.teacher):
            raise ValueError("distill must be above 0 with distill_tokens or teacher")
        if self.distill > 1:
            raise ValueError(f"distill must be at most 1, not {self.distill}")

    @property
    def global_batch_size(self) -> int:
        """The sequences in one optimizer step. The number of ranks does not change it."""
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def schedule_length(self) -> int:
        return self.max_iters if self.lr_decay_iters is None else self.lr_decay_iters

    def get_batch_size(self, step: int) -> int:
        """A quarter of the global batch, then half. Early steps gain little from more sequences."""
        warmup_steps = round(self.batch_warmup * self.schedule_length)
        if step >= warmup_steps:
            return self.global_batch_size
        return math.ceil(self.global_batch_size / (4 if step < warmup_steps / 2 else 2))

    def build_model_config(self, overrides: Settings, vocab_size: int) -> GPTConfig:
        """The config of a model trained from scratch. `overrides` can set any GPTConfig field."""
        defaults = {"tie_embeddings": overrides.get("arch") == "gpt2"}
        values = overrides | asdict(self) | {"vocab_size": vocab_size}
        explicit = {key: value for key, value in values.items() if value is not None}
        return build_config(GPTConfig, defaults | explicit)

    def get_lr(self, step: int) -> float:
        """Linear warmup. Of the remaining steps, half are constant and half decay linearly."""
        if not self.decay_lr:
            return self.learning_rate
        last_step = self.schedule_length
        warmup_steps = last_step // 50 if self.warmup_iters is None else self.warmup_iters
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / (warmup_steps + 1)
        decay_steps = max(1, (last_step - warmup_steps) / 2)
        remaining_fraction = min(1, max(0, last_step - step) / decay_steps)
        return self.min_lr + remaining_fraction * (self.learning_rate - self.min_lr)


SETTINGS = (TrainConfig, GPTConfig)  # the fields of both are the keys of presets and flags


def train(overrides: Settings, distributed: training.DistributedContext, stack: ExitStack) -> None:
    """`overrides` holds the keys that were set by a preset or a flag. `stack` closes on return."""
    # ---- Config: defaults < settings of the source or the resumed run < overrides.
    # `init` holds the checkpoint that init_from names, if any, and the state to resume from.
    settings, init = training.resolve_init_from(overrides, TrainConfig.out_dir, distributed)
    cfg = build_config(TrainConfig, settings)
    device = distributed.init_device(cfg.device, cfg.backend)

    # ---- Data, tokenized on first use. With a source, cfg.dataset may be empty.
    data = training.load_dataset(cfg, init, distributed) if cfg.dataset else None
    if init.source:
        n_kv_head = cfg.n_kv_head or init.source.config.n_kv_head
        model_config = replace(init.source.config, n_kv_head=n_kv_head, dropout=cfg.dropout)
    else:
        assert data
        model_config = cfg.build_model_config(overrides, data.corpus.tokenizer.vocab_size)

    # ---- Plan: dtype, compile and recompute if they are auto, and each rank's micro-batches
    plan = training.plan_run(cfg, model_config, init, distributed)
    cfg.compile = plan.compile  # checkpoints store cfg, so a resumed run makes the same choice

    # ---- Output: lock out_dir. A previous run there is moved to out_dir.1 at the first save.
    run = stack.enter_context(training.RunDirectory(cfg, model_config, init, data, distributed))

    # ---- Conversion: save the pooled model as step 0, and make it init.source
    if init.needs_conversion:
        training.convert(cfg, plan, init, data, run, distributed)
        if cfg.eval_only or cfg.max_iters == 0:
            return
    elif cfg.distill_tokens and init.source and not init.train_state:
        training.log_estimates(cfg, plan, init.source, device)
    if cfg.distill_tokens:
        stack.enter_context(training.report_distillation_on_exit(run, plan.dtype))
    if data is None and cfg.distill_tokens:  # the teacher writes the text
        data = run.data = training.generate_dataset(cfg, init, distributed)
    if data is None:  # max_iters=0: only write the source's weights to out_dir
        run.save_source()
        return

    # ---- Model: float32 weights from init.source, or random. With shard=True, FSDP is applied.
    torch.manual_seed(cfg.seed)
    model = training.build_model(model_config, init.source, plan, distributed)
    if cfg.eval_only:
        loss = training.evaluate_loss(model, data.val, plan, distributed)
        print_result(f"val loss {loss:.4f}")
        run.log_metrics(iter=init.source_step, val_loss=loss, eval_only=True, dataset=cfg.dataset)
        return
    teacher = None
    if init.teacher:
        teacher = training.build_teacher(init.teacher, cfg.distill or 0, plan, distributed)
    val_teacher = None if cfg.dataset else teacher  # generated text has noise among its tokens

    # ---- Optimizer: Muon for the blocks' matrices, AdamW for the rest, or AdamW for everything
    optimizer = training.MuonAdamW(model, cfg, plan.dtype, distributed)
    scaler = torch.GradScaler(device.type, enabled=plan.dtype == torch.float16)  # else a no-op
    if init.train_state and init.start_step > 0:
        optimizer.load_full_state(init.train_state.optimizer)
        scaler.load_state_dict(init.train_state.scaler or scaler.state_dict())
    init.release_tensors(teacher.model if teacher else None)  # the models have copied them

    # ---- Compile, DDP and mixed precision. Evaluation and checkpoints use the unwrapped `model`.
    if plan.loss_chunk_size:  # a large vocabulary: compute the logits of a few tokens at a time
        training.enable_chunked_loss(model, plan, scaler)
    wrapped_model: Callable[..., Tensor] = model
    if cfg.compile:
        wrapped_model = torch.compile(model, backend=training.get_compile_backend(), dynamic=False)
        if teacher:
            teacher.model.compile(backend=training.get_compile_backend(), dynamic=False)
    if distributed.world_size > 1 and not plan.shard:
        wrapped_model = DDP(wrapped_model, process_group=distributed.device_group)
    autocast = torch.autocast(device.type, plan.dtype, enabled=plan.dtype != torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = True
    # If model.py was edited to modify activations in place, autograd must keep copies of them.
    autograd_context = allow_mutation_on_saved_tensors if plan.copy_activations else nullcontext

    def iter_train_offsets() -> Iterator[list[int]]:
        """This rank's slice of each step's batch, which depends only on cfg.seed and the step."""
        for step in range(init.start_step, cfg.max_iters):
            count, size = plan.split_batch(cfg.get_batch_size(step))
            start = step * cfg.global_batch_size + distributed.rank * count * size
            for first in range(start, start + count * size, size):
                yield data.train.get_train_offsets(cfg.seed, range(first, first + size))

    batches = data.train.prefetch_batches(iter_train_offsets(), device)
    stack.callback(batches.close)

    def iter_micro_batches() -> Iterator[tuple[Tensor, Tensor]]:
        """Those of the next step."""
        for _ in range(micro_batch_count):
            distributed.check_stop_signal()
            yield next(batches)

    # The step's targets, over all ranks. A tensor, so that a CUDA graph reads its current value.
    step_target_count = torch.zeros((), device=device)

    def train_step(micro_batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Forward, backward, clip and update. Only the float16 scaler synchronizes with the GPU."""
        step_loss = torch.zeros((), device=device)
        for index, (x, y) in enumerate(micro_batches):  # gradient accumulation
            if isinstance(wrapped_model, DDP):  # all-reduce only in the last backward pass
                wrapped_model.require_backward_grad_sync = index == micro_batch_count - 1
            # The loss is the mean over the step's targets. DDP and FSDP divide by world_size.
            loss_weight = (y >= 0).sum() * distributed.world_size / step_target_count
            with autograd_context(), training.select_attention_kernel(plan.cudnn_attention):
                with autocast, training.use_cpu_training_kernels(device):
                    targets = teacher.compute_targets(x, y) if teacher and cfg.distill else y
                    loss = wrapped_model(x, targets) * loss_weight
                scaler.scale(loss).backward()
            step_loss += loss.detach()
        if cfg.grad_clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        return step_loss

    # A small step on a GPU is recorded once and replayed, so Python in train_step does not rerun.
    run_step = training.GraphedStep(train_step, model, optimizer) if plan.cuda_graph else train_step

    # ---- The training loop. Ctrl-C or SIGTERM raises StopRequest before the next forward pass.
    stack.enter_context(distributed.defer_stop_signals())
    training.log_run_summary(cfg, plan, model, distributed)
    step = init.start_step  # the number of completed steps
    val_loss = init.start_val_loss  # None until the current weights have been evaluated
    progress = stack.enter_context(training.ProgressBar(cfg, plan, model, step, distributed))
    try:
        while True:
            is_final = step >= cfg.max_iters
            if val_loss is None and (is_final or step % cfg.eval_interval == 0):
                val_loss = training.evaluate_loss(model, data.val, plan, distributed, val_teacher)
                training.check_finite(val_loss, step)
                is_uptrained = is_final and init.needs_conversion and not cfg.distill_tokens
                label = "after uptraining" if is_uptrained else f"step {step}"
                print_result(f"{label}: val loss {val_loss:.4f}")
                run.log_metrics(iter=step, val_loss=val_loss)
                run.save_checkpoint(model, optimizer, scaler, step, val_loss, is_final)
                progress.reset_timer()
            if is_final:
                break

            batch_size = cfg.get_batch_size(step)
            micro_batch_count, micro_batch_size = plan.split_batch(batch_size)
            sample_count = distributed.world_size * micro_batch_count * micro_batch_size
            first_sample = step * cfg.global_batch_size
            samples = range(first_sample, first_sample + sample_count)
            step_target_count.fill_(data.train.count_train_targets(cfg.seed, samples))
            lr = cfg.get_lr(step) * math.sqrt(batch_size / cfg.global_batch_size)
            for group in optimizer.param_groups:
                group["lr"] = lr  # Muon multiplies it by muon_lr / learning_rate
            if cfg.dropout:  # so that a resumed run draws the same dropout masks
                torch.manual_seed(hash((cfg.seed, step, distributed.rank)))
            step_loss = run_step(iter_micro_batches())
            step += 1
            val_loss = None
            progress.advance(sample_count)

            if step % cfg.log_interval == 0:
                loss = distributed.reduce_sum(step_loss) / distributed.world_size
                training.check_finite(loss, step)
                run.log_metrics(iter=step, loss=loss, **progress.report_throughput(loss), lr=lr)
    except training.StopRequest as stop:  # an interrupted step has not changed the weights
        run.save_checkpoint(model, optimizer, scaler, step, val_loss, is_final=True)
        log_message(f"Saved step {step}. Continue with --init_from=resume --out_dir={run.path}")
        raise SystemExit(128 + stop.signal_number) from None


def main(overrides: Settings) -> None:
    with training.DistributedContext() as distributed, ExitStack() as stack:
        stack.enter_context(training.limit_openmp_spinning())  # when other programs share the CPU
        train(overrides, distributed, stack)


if __name__ == "__main__":
    run_command(main, *SETTINGS)
