"""Resolves init_from: the checkpoint that a run starts from, and the settings that it implies."""

import math
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from nanogqa.configurator import Settings
from nanogqa.corpus import locate
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.formats.architecture import Probe, is_close
from nanogqa.formats.checkpoint import Checkpoint, TrainState
from nanogqa.formats.sources import (
    CONVERSION_MARKER,
    compute_weights_digest,
    extract_weights,
    find_checkpoint_file,
    load_checkpoint,
    read_checkpoint,
)
from nanogqa.model import GPT, get_divisors
from nanogqa.training import distill_settings
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.rates import get_muon_lr, merge_rate_layers
from nanogqa.training.sharding import is_sharded
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.files import read_json

# The settings that a new run inherits from a source that train.py wrote.
DATA_KEYS = ("dataset", "text_key", "block_size")
INHERITED_KEYS = (
    *DATA_KEYS, "batch_size", "gradient_accumulation_steps", "eval_iters",
    "dropout", "optimizer", "muon_momentum", "weight_decay", "beta1", "beta2", "grad_clip",
)  # fmt: skip
FINE_TUNE_DEFAULTS: Settings = {
    "max_iters": 50,
    "batch_size": 4,
    "eval_iters": 8,
    "learning_rate": 1e-4,
    "muon_lr": 1e-3,
    "muon_momentum": 0.9,
    "embedding_lr_scale": 1.0,
}
# The values that a run of release 0.2.0 had, for the keys that its checkpoint lacks.
RELEASED_SETTINGS: Settings = {"embedding_lr_scale": 1.0, "batch_warmup": 0.0, "teacher": None}
FIXED_ON_RESUME = ("optimizer", "block_size", "embedding_lr_scale", "batch_warmup", "teacher")
FINE_TUNE_MAX_BLOCK_SIZE = 1024  # the default sequence length. The model keeps its context length
FINE_TUNE_LR_SCALE = 0.1  # times the learning rates that trained the source


@dataclass
class RunInit:
    """The state that a run starts from."""

    source: Checkpoint | None = None  # the initial weights; None from scratch
    train_state: TrainState | None = None  # set if the run continues from out_dir/ckpt.pt
    teacher: Checkpoint | None = None
    needs_conversion: bool = False  # n_kv_head is below the source's
    is_pooled_model_saved: bool = False  # an interrupted conversion left its result in ckpt.pt
    has_fine_tune_lr: bool = False  # a run that starts from this one does not lower it again
    legacy_edits: dict[str, str | None] = field(default_factory=dict)  # Checkpoint.edits to save
    command: Settings = field(default_factory=dict)  # the overrides; a restart compares its own
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # for wandb

    @property
    def source_step(self) -> int:
        return (self.source and self.source.iter) or 0

    @property
    def start_step(self) -> int:
        return self.source_step if self.train_state else 0

    @property
    def start_val_loss(self) -> float | None:
        return self.source.val_loss if self.source and self.train_state else None

    def __getstate__(self) -> dict[str, object]:
        """Pickle without tensors. The other ranks receive those later, one at a time."""
        state = dict(vars(self))
        for key in ("source", "teacher"):
            if state[key]:
                state[key] = replace(state[key], weights={}, progress=None, signature=None)
        if self.train_state:
            state["train_state"] = replace(self.train_state, optimizer={}, teacher=None)
        return state

    def release_tensors(self, teacher: GPT | None) -> None:
        """Free the checkpoints' tensors, once the models and the optimizer have copied them."""
        if self.teacher and teacher and not is_sharded(teacher.wte.weight):
            self.teacher.weights = teacher.state_dict()
        if self.source:
            self.source.weights = {}
        if self.train_state:
            self.train_state.optimizer = {}
        hardware.return_freed_memory()


def get_uptraining_steps(source_steps: int) -> int:
    return math.ceil(source_steps / 20)  # 5%, as in Ainslie et al.


def get_fine_tune_defaults(source: Checkpoint, use_fine_tune_lr: bool) -> Settings:
    defaults = dict(FINE_TUNE_DEFAULTS)
    defaults["block_size"] = min(source.config.block_size, FINE_TUNE_MAX_BLOCK_SIZE)
    saved = source.settings
    if saved.get("distill_tokens"):  # its batch and its rates do not suit a fine-tune
        defaults |= {key: saved[key] for key in DATA_KEYS if saved[key]}
        return defaults | {"seed": saved["seed"] + 1}
    if saved:
        defaults |= {key: saved[key] for key in INHERITED_KEYS if saved.get(key) not in (None, "")}
        defaults["seed"] = saved["seed"] + 1  # or the source's first batches would repeat
        scale = FINE_TUNE_LR_SCALE if use_fine_tune_lr and not source.fine_tune else 1
        defaults |= {key: saved[key] * scale for key in ("learning_rate", "muon_lr")}
    if source.iter:
        defaults["max_iters"] = get_uptraining_steps(source.iter)
    return defaults


def get_fixed_settings(source: Checkpoint) -> Settings:
    """What the weights determine: the tokenizer, and GPTConfig except dropout and block_size."""
    fixed = asdict(source.config) | {"tokenizer": source.tokenizer.kind}
    return {key: value for key, value in fixed.items() if key not in ("dropout", "block_size")}


def apply_fixed_settings(overrides: Settings, fixed: Settings, source_name: str) -> Settings:
    """`overrides | fixed`, with a warning that lists the conflicts."""
    conflicts = [
        f"{key}={value} (not {overrides[key]})"
        for key, value in fixed.items()
        if overrides.get(key) not in (None, value)
    ]
    if conflicts:
        log_message(f"{source_name} fixes {', '.join(conflicts)}.")
    return overrides | fixed


def resume_run(overrides: Settings, path: Path) -> tuple[Settings, RunInit]:
    if not path.exists():
        raise ValueError(f"nothing to resume: {path} does not exist. Name the run's --out_dir.")
    source = load_checkpoint(path)
    if not source.progress:
        raise ValueError(f"{path} is not a nanogqa run. Start from it: --init_from={path}")
    saved = RELEASED_SETTINGS | source.settings
    fixed = get_fixed_settings(source) | {key: saved[key] for key in FIXED_ON_RESUME}
    if "learning_rate" in overrides:
        overrides = overrides | {"muon_lr": get_muon_lr(saved, overrides)}
    location = {"init_from": "resume", "out_dir": str(path.parent)}
    settings = saved | apply_fixed_settings(overrides, fixed, "The resumed run") | location
    if not overrides.get("distill_tokens"):  # auto or 0 leaves the run as it is
        settings["distill_tokens"] = saved.get("distill_tokens")
    elif saved.get("distill_tokens"):
        settings["max_iters"] = distill_settings.count_steps(settings)
    else:
        raise ValueError(
            f"{path.parent} was not a distillation. To distill it, start a new run: "
            f"--init_from={path.parent} --teacher=SOURCE"
        )
    # A distillation can generate its text, but eval_only has no teacher to do so.
    needs_dataset = settings["max_iters"] and not settings.get("distill_tokens")
    if (needs_dataset or settings["eval_only"]) and not settings["dataset"]:
        raise ValueError(
            f"{path.parent} was saved with no data. To train or evaluate it, give --dataset."
        )
    changes = [
        f"{key}={value} (was {saved.get(key)})"
        for key, value in overrides.items()
        if key not in fixed | location and settings[key] != saved.get(key)
    ]
    if changes:
        log_message(f"Changed: {', '.join(changes)}.")
    return settings, RunInit(
        source,
        train_state=source.progress,
        teacher=source.progress.teacher,
        has_fine_tune_lr=source.fine_tune,
        legacy_edits=source.edits,
        run_id=source.progress.run_id,
    )


def select_dataset(overrides: Settings, defaults: Settings) -> str:
    """The dataset of a run from a source, or "". It is never TrainConfig's default dataset.

    `defaults` holds the source's own dataset, if it has one.
    """
    if "dataset" in overrides:
        return overrides["dataset"]
    try:
        return locate.resolve_dataset(defaults.get("dataset", ""))
    except ValueError:
        return ""


def check_run_without_data(
    overrides: Settings, defaults: Settings, source_name: str, needs_conversion: bool
) -> None:
    """Raise unless the run only converts or saves the source."""
    reason = f"{source_name} has no dataset of its own"
    if "dataset" in defaults:
        reason = f"{source_name} was trained on {defaults['dataset']}, which no longer exists"
    max_iters = overrides.get("max_iters")
    eval_only = overrides.get("eval_only")
    if overrides.get("teacher") and not eval_only:
        raise ValueError(f"{reason}. To learn from teacher, give --dataset or --distill_tokens.")
    if not needs_conversion:
        if max_iters != 0 or eval_only:
            raise ValueError(f"{reason}. To train or evaluate it, give --dataset.")
    elif max_iters and not eval_only:
        raise ValueError(
            f"{reason}. To uptrain for max_iters={max_iters}, give --dataset. "
            "To distill on generated text, give --distill_tokens instead. "
            "To convert without either, set --max_iters=0."
        )
    elif "dataset" in defaults:
        log_message(f"{reason}. Converting without a dataset, and so without uptraining.")


def load_teacher(name: str, student: Checkpoint, block_size: int) -> Checkpoint:
    teacher = load_checkpoint(name)
    if not teacher.has_same_vocabulary(student):
        raise ValueError(f"teacher={name} has another vocabulary than init_from")
    if teacher.config.block_size < block_size:
        raise ValueError(f"teacher={name} needs --block_size={teacher.config.block_size} or less")
    return extract_weights(teacher)


def is_fine_tune(overrides: Settings, source_name: str) -> bool:
    """Whether the run trains or saves the source again with the K/V heads that it has."""
    if overrides.get("eval_only"):
        return False
    if overrides.get("n_kv_head") is None:
        return True
    file = find_checkpoint_file(source_name)  # a Hugging Face model loads the same either way
    return file is not None and read_checkpoint(file).config.n_kv_head == overrides["n_kv_head"]


def check_target_kv_heads(target_kv_heads: int, source_kv_heads: int, source_name: str) -> None:
    if target_kv_heads > source_kv_heads:
        raise ValueError(
            f"{source_name} has {source_kv_heads} K/V heads. Repeating them to make "
            f"{target_kv_heads} would grow the cache and recover no quality."
        )
    if target_kv_heads not in get_divisors(source_kv_heads):
        raise ValueError(
            f"n_kv_head={target_kv_heads} must divide the source's {source_kv_heads}: "
            f"choose from {', '.join(map(str, get_divisors(source_kv_heads)))}"
        )


def init_from_source(
    overrides: Settings, source_name: str, world_size: int
) -> tuple[Settings, RunInit]:
    source = load_checkpoint(source_name, is_fine_tune=is_fine_tune(overrides, source_name))
    source_kv_heads = source.config.n_kv_head
    target_kv_heads = overrides.get("n_kv_head")
    if target_kv_heads is None:
        target_kv_heads = source_kv_heads
    check_target_kv_heads(target_kv_heads, source_kv_heads, source_name)
    needs_conversion = target_kv_heads < source_kv_heads
    # The other pooling methods lose so much that uptraining needs the source's full learning rate.
    use_fine_tune_lr = not needs_conversion or overrides.get("pool", "fit") == "fit"
    fixed = get_fixed_settings(source) | {"n_kv_head": target_kv_heads}
    if overrides.get("block_size", 0) > source.config.block_size:
        fixed["block_size"] = source.config.block_size
    defaults = get_fine_tune_defaults(source, use_fine_tune_lr)
    explicit = apply_fixed_settings(overrides, fixed, source_name)
    explicit["dataset"] = select_dataset(overrides, defaults)
    explicit.setdefault("block_size", defaults["block_size"])

    # A run that was only pooled, and is now given its teacher, counts as its conversion would.
    pool = source.settings.get("pool", "fit") if source.iter == 0 else "fit"
    is_fitted = use_fine_tune_lr if needs_conversion else pool == "fit"
    distill_tokens = 0
    if needs_conversion or overrides.get("teacher"):
        distill_tokens = distill_settings.select_distill_tokens(
            source, explicit, is_fitted, world_size
        )
    else:
        refuse_distillation(overrides)
    explicit["distill_tokens"] = distill_tokens
    if distill_tokens:
        defaults |= distill_settings.get_defaults(source, explicit, is_fitted, world_size)
        explicit["max_iters"] = distill_settings.count_steps(defaults | explicit)
    elif not explicit["dataset"]:
        check_run_without_data(overrides, defaults, source_name, needs_conversion)
        explicit["max_iters"] = 0
    settings = defaults | explicit | {"muon_lr": get_muon_lr(defaults, overrides)}

    teacher = None
    if overrides.get("teacher"):
        teacher = load_teacher(overrides["teacher"], source, explicit["block_size"])
    return settings, RunInit(
        source,
        teacher=teacher,
        needs_conversion=needs_conversion,
        has_fine_tune_lr=use_fine_tune_lr,
        # A fine-tune or a plain save declares that the weights belong to the current model.py.
        legacy_edits=source.edits if needs_conversion else {},
    )


def refuse_distillation(overrides: Settings) -> None:
    for key in ("distill_tokens", "teacher"):
        if overrides.get(key):
            raise ValueError(
                f"{key} needs a source in --init_from, and either --teacher or an --n_kv_head "
                "below the source's"
            )


def is_same_command(overrides: Settings, path: Path) -> bool:
    """Whether a run with these `overrides` wrote the checkpoint at `path`."""
    saved = read_checkpoint(path) if path.exists() else None
    if not (saved and saved.progress):
        return False
    return saved.progress.command == overrides


def resume_conversion(
    overrides: Settings, path: Path, world_size: int
) -> tuple[Settings, RunInit] | None:
    """Continue the conversion that saved `path`. None if its source, data or model.py changed."""
    saved = read_checkpoint(path)
    assert saved.progress
    marker = read_json(path.with_name(CONVERSION_MARKER))
    source_name = str(marker["source"])
    overrides = overrides | {"init_from": source_name}
    settings, init = init_from_source(overrides, source_name, world_size)
    assert init.source
    if compute_weights_digest(init.source) != marker["source_digest"]:
        return None
    if saved.signature is None or not is_close(Probe(saved.config).signature, saved.signature):
        return None
    fingerprint = ""
    if settings["dataset"]:
        corpus = prepare_corpus(settings["dataset"], saved.tokenizer.spec, settings.get("text_key"))
        fingerprint = corpus.fingerprint
    if fingerprint != (saved.progress.data if saved.settings["dataset"] else ""):
        return None
    if saved.iter:
        return resume_run({}, path)
    return settings, replace(init, run_id=saved.progress.run_id, is_pooled_model_saved=True)


def select_init(
    command: Settings, out_dir: Path, may_be_restart: bool, world_size: int
) -> tuple[Settings, RunInit]:
    latest_path = out_dir / "ckpt.pt"
    init_from = command.get("init_from", "scratch")
    if may_be_restart and is_same_command(command, latest_path):
        init_from = "resume"
    overrides = merge_rate_layers(command, resuming=init_from == "resume")
    if "dataset" in overrides:
        overrides["dataset"] = locate.resolve_dataset(overrides["dataset"])
    if overrides.get("distill_tokens") and "max_iters" in overrides:
        raise ValueError("distill_tokens and max_iters both set the run's length. Give only one.")
    if init_from == "scratch":
        refuse_distillation(overrides)
        if overrides.pop("vocab_size", None):
            log_message("The tokenizer fixes vocab_size.")
        return overrides, RunInit()
    if init_from == "resume":
        return resume_run(overrides, latest_path)
    if (out_dir / CONVERSION_MARKER).exists() and is_same_command(command, latest_path):
        resumed = resume_conversion(overrides, latest_path, world_size)
        if resumed:
            return resumed
    return init_from_source(overrides, init_from, world_size)


def resolve_init_from(
    overrides: Settings, default_out_dir: str, distributed: DistributedContext
) -> tuple[Settings, RunInit]:
    """Load what init_from names, on rank 0. Returns the settings for TrainConfig with it."""
    out_dir = Path(overrides.get("out_dir", default_out_dir))
    may_be_restart = distributed.may_be_restart()
    settings, init = distributed.run_on_rank_zero(
        lambda: select_init(overrides, out_dir, may_be_restart, distributed.world_size)
    )
    init.command = overrides
    return settings, init
