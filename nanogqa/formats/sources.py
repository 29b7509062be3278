"""The value of --init_from -> a Checkpoint -> a model."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nanogqa.formats import checkpoint, hf, nanogpt
from nanogqa.formats.architecture import Probe, compute_stock_signature, is_close
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.model import GPT, GPTConfig
from nanogqa.utils import hardware, hub
from nanogqa.utils.console import log_message
from nanogqa.utils.files import require_version

# In a run directory from when a conversion saves its pooled model until the run finishes.
CONVERSION_MARKER = ".conversion.json"


def select_run_checkpoint(run_directory: Path) -> Path:
    """best.pt, or a later ckpt.pt if best.pt is step 0 or no evaluation has run since best.pt."""
    best_path = run_directory / "best.pt"
    latest_path = run_directory / "ckpt.pt"
    try:
        best_step = checkpoint.load_plain_data(best_path)["iter"]
        latest = checkpoint.load_plain_data(latest_path)
        eval_interval = latest["settings"]["eval_interval"]
        if latest["iter"] <= best_step:
            return best_path
    except (
        ValueError,
        LookupError,
        TypeError,
    ):  # a file is corrupt, or is not a nanogqa checkpoint
        return best_path
    next_eval_step = (best_step // eval_interval + 1) * eval_interval
    unevaluated = "val_loss" not in latest and latest["iter"] <= next_eval_step
    # A fine-tune may be meant to raise the validation loss, but a distillation never is.
    is_untrained = best_step == 0 and not latest["settings"].get("distill_tokens")
    return latest_path if is_untrained or unevaluated else best_path


def find_checkpoint_file(source: str) -> Path | None:
    """The checkpoint file that `source` names, or None for a Hugging Face model."""
    path = Path(source)
    if (path / "best.pt").is_file() and (path / "ckpt.pt").is_file():
        return select_run_checkpoint(path)
    for file in (path, path / "best.pt", path / "ckpt.pt"):
        if file.is_file():
            return file
    hub_id = re.fullmatch(r"(?!out/)\w[\w.-]*/[\w.-]+(?<!\.pt)", source) or source in hub.GPT2_NAMES
    if (path / "config.json").is_file() or (hub_id and not path.exists()):
        return None
    raise ValueError(f"no model at {source}: expected a run directory, a checkpoint or a hub id")


def find_newest_run() -> str:
    runs = [best.parent for best in Path("out").glob("*/best.pt")]
    if not runs:
        raise ValueError("there is no run under out/. Train one, or name a model with --init_from.")
    run = max(runs, key=lambda run: max(file.stat().st_mtime for file in run.glob("*.pt")))
    log_message(f"Using {run}, the newest run.")
    return str(run)


def read_checkpoint(file: Path) -> Checkpoint:
    """A nanogqa or nanoGPT file, without the checks and log messages of `load_checkpoint`."""
    data = checkpoint.load_plain_data(file)
    if isinstance(data, dict):
        require_version(file, data.get("format_version", 1), checkpoint.FORMAT_VERSION)
    if not (isinstance(data, dict) and {"model", "model_args"} <= data.keys()):
        raise ValueError(f"{file} is not a nanogqa or nanoGPT checkpoint")
    if "format_version" in data:
        return checkpoint.from_plain_data(data)
    return nanogpt.read_checkpoint(data, file)


def require_trained_weights(saved: Checkpoint, file: Path) -> None:
    """Refuse a run that was to train but saved only its initial weights. Pooled weights pass."""
    max_iters = saved.settings.get("max_iters")
    is_pooled = saved.settings.get("distill_tokens") or file.with_name(CONVERSION_MARKER).exists()
    if saved.iter == 0 and max_iters and not is_pooled:
        raise ValueError(
            f"{file.parent} holds only its initial weights: step 0 of max_iters={max_iters}. "
            f"Train it with --init_from=resume --out_dir={file.parent}, or name {file} to load "
            "step 0."
        )


def log_loaded_step(saved: Checkpoint, file: Path) -> None:
    if saved.iter is not None:
        loss = "" if saved.val_loss is None else f", val loss {saved.val_loss:.4f}"
        log_message(f"Loaded step {saved.iter} from {file}{loss}.")


def warn_if_initial_loss_is_lower(saved: Checkpoint, file: Path) -> None:
    """Report why a run directory did not resolve to best.pt, though `saved` was evaluated."""
    best_path = file.with_name("best.pt")
    if file != best_path and best_path.is_file() and saved.val_loss is not None:
        best_loss = read_checkpoint(best_path).val_loss
        if best_loss is not None:
            log_message(
                f"Step 0 had a lower val loss, {best_loss:.4f}. To load it, name {best_path}."
            )


def check_architecture(saved: Checkpoint, source: str | Path, is_fine_tune: bool) -> None:
    """Compare the current model.py with the one that trained the weights.

    Stock weights may be tried under an edit. Weights that were trained with an edit need it, unless
    they are about to be fine-tuned.
    """
    if saved.edits:
        log_message(
            f"{source} was trained with edits to {', '.join(saved.edits)}. Use that model.py."
        )
        return
    try:
        signature = Probe(saved.config).signature
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"model.py cannot run the config of {source} ({cause})") from error
    if saved.signature is not None and is_close(signature, saved.signature):
        return
    stock_signature = compute_stock_signature(saved.config)
    was_stock = saved.signature is None or is_close(saved.signature, stock_signature)
    if was_stock and is_close(signature, stock_signature):
        return
    message = f"model.py computes another function than the model.py that trained {source}"
    if not (was_stock or is_fine_tune):
        raise ValueError(f"{message}. Restore that one, or fine-tune with train.py --init_from.")
    log_message(f"{message}, so expect a higher loss until it is fine-tuned.")


def load_checkpoint(source: str | Path, is_fine_tune: bool = False) -> Checkpoint:
    """A run directory, a nanogqa or nanoGPT checkpoint, `gpt2*`, a hub id or its directory."""
    file = find_checkpoint_file(str(source))
    if file is None:
        saved = hf.read_model(str(source))
    elif Path(source).is_dir():
        saved = read_checkpoint(file)
        require_trained_weights(saved, file)
        log_loaded_step(saved, file)
        warn_if_initial_loss_is_lower(saved, file)
    else:
        saved = read_checkpoint(file)
        log_loaded_step(saved, file)
    check_architecture(saved, source, is_fine_tune)
    return saved


def compute_weights_digest(source: Checkpoint) -> str:
    """The SHA-256 of the config, the tokenizer and every byte of every tensor."""
    digest = hashlib.sha256(repr((source.config, source.tokenizer.spec)).encode())
    for name in sorted(source.weights):
        tensor = source.weights[name]
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class SkipInit(TorchFunctionMode):
    """Skips torch.nn.init, so that weights take no time or resident memory until assigned."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__module__", "") == nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **kwargs)


def build_uninitialized_model[Model: GPT](model_class: type[Model], config: GPTConfig) -> Model:
    with SkipInit():
        return model_class(config)


def get_validated_weights(source: Checkpoint, model: GPT) -> Mapping[str, Tensor]:
    """The source's weights, checked against the model's names and shapes, without a tied lm_head.

    They are read lazily, and may share memory with the source.
    """
    config = model.config
    tied_names = {"lm_head.weight"} if config.tie_embeddings else set()
    shapes = {
        name: tensor.shape for name, tensor in model.state_dict().items() if name not in tied_names
    }
    mismatched_names = shapes.keys() ^ (set(source.weights) - tied_names)
    if mismatched_names:
        name = min(mismatched_names)
        location = "the checkpoint" if name in shapes else "model.py"
        raise ValueError(f"the weights do not match the model: {location} has no {name}")

    def read_weight(name: str) -> Tensor:
        tensor = source.weights[name]
        if name in ("wte.weight", "lm_head.weight") and config.vocab_size <= len(tensor):
            padding = config.padded_vocab_size - len(tensor)
            tensor = F.pad(tensor, (0, 0, 0, padding)) if padding else tensor
        if tensor.shape != shapes[name]:
            raise ValueError(
                f"the weights do not match the model: {name} has shape {tuple(tensor.shape)}, "
                f"expected {tuple(shapes[name])}"
            )
        return tensor

    return hf.LazyWeights({name: partial(read_weight, name) for name in shapes})


def clone_to_huge_pages(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A floating-point tensor is also converted to `dtype`, unless that is None."""
    if dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    return hardware.allocate_huge_pages(tensor.shape, dtype).copy_(tensor)


def assign_weights[Model: GPT](model: Model, weights: Mapping[str, Tensor]) -> Model:
    """Use `weights` as the model's parameters, without copying them."""
    model.load_state_dict(weights, strict=False, assign=True)
    if model.config.tie_embeddings:
        model.lm_head.weight = model.wte.weight
    return model


def build_model(source: Checkpoint, dtype: torch.dtype | None = torch.float32) -> GPT:
    """The source's model. If `dtype` is None, each weight keeps its stored dtype."""
    model = build_uninitialized_model(GPT, source.config)
    weights = get_validated_weights(source, model)
    return assign_weights(
        model, {name: clone_to_huge_pages(weights[name], dtype) for name in weights}
    )


def extract_weights(source: Checkpoint) -> Checkpoint:
    """The model alone, in memory and in its stored dtype, without the state of its run."""
    weights = build_model(source, dtype=None).state_dict()
    return Checkpoint(source.config, weights, source.tokenizer, edits=source.edits)
