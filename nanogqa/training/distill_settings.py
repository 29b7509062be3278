"""The settings that `distill_tokens` implies: the steps, the batch and the learning rates."""

import math
import statistics

from nanogqa.configurator import Settings
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.model import GPTConfig
from nanogqa.training.chunked_loss import get_chunk_size
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.sizes import (
    count_block_activations,
    count_distillation_flops,
    count_parameters,
)

# A step has about this times sqrt(distill_tokens) tokens. The batch and the step count then grow
# together, so every budget takes the same learning rate.
STEP_TOKENS_SCALE = 8
MAX_STEP_TOKENS = 2**20
MAX_MICRO_BATCH_TOKENS = 2**14
LR_SCALE = 0.15  # a step changes a weight by min(MAX_RELATIVE_LR, LR_SCALE / n_embd) of its RMS
MAX_RELATIVE_LR = 0.005
MAX_WARMUP_STEPS = 100
UNFITTED_LR_FACTOR = 10  # after pool=mean, first or random, the student is far from the teacher

AUTO_SECONDS = 600  # of training on one GPU, for distill_tokens=auto
UTILIZATION = 0.4  # assumed, of the GPU's peak FLOP/s
DEFAULT_PEAK_FLOPS = 5e13  # of a GPU that hardware.PEAK_TFLOPS lacks
AUTO_TOKENS_PER_PARAMETER = 0.25  # at most
MIN_AUTO_TOKENS = 2**20  # the fit on a GPU has already seen about as many
# The student's weights, gradients and momentum and the teacher's weights in float32, 16-bit copies,
# and the optimizer's temporaries.
BYTES_PER_PARAMETER = 24
ACTIVATION_BYTES = 4  # per element of count_block_activations, which is a lower bound at 2 bytes
CUDA_CONTEXT_BYTES = 2**31
LOGIT_BYTES = 20  # per logit of a chunk: both models' logits and probabilities, and the gradients
SAVE_SECONDS = 1200  # between a GPU's checkpoints, which can be 100 GB
MIN_EVAL_INTERVAL = 250


def get_max_micro_batch_tokens(config: GPTConfig, settings: Settings, world_size: int) -> float:
    """The tokens whose activations fit beside the weights. Negative if the weights do not fit."""
    device = hardware.select_device(settings.get("device"))
    used_bytes: float = BYTES_PER_PARAMETER * count_parameters(config)
    if settings.get("shard") and world_size > 1:
        # Both models' embeddings and heads stay gathered, in float32.
        used_bytes = used_bytes / world_size + 16 * config.vocab_size * config.n_embd
    used_bytes += LOGIT_BYTES * get_chunk_size(config, device) * config.vocab_size
    spare_bytes = hardware.get_total_memory(device) - used_bytes - CUDA_CONTEXT_BYTES
    return spare_bytes / (ACTIVATION_BYTES * config.n_layer * count_block_activations(config))


def estimate_gpu_tokens_per_s(config: GPTConfig, settings: Settings) -> float:
    """For each GPU, from its data sheet, so that a command always resolves alike. 0 on a CPU."""
    device = hardware.select_device(settings.get("device"))
    if device.type != "cuda":
        return 0
    flops_per_s = UTILIZATION * (hardware.get_peak_flops(device) or DEFAULT_PEAK_FLOPS)
    return flops_per_s / count_distillation_flops(config, settings["block_size"])


def has_memory_for_a_sequence(config: GPTConfig, settings: Settings, world_size: int) -> bool:
    return bool(get_max_micro_batch_tokens(config, settings, world_size) >= settings["block_size"])


def select_distill_tokens(
    source: Checkpoint, settings: Settings, is_fitted: bool, world_size: int
) -> int:
    """auto is 0 if the run asks for something else: max_iters, a baseline, or uptraining."""
    if settings.get("eval_only"):
        return 0
    if settings.get("distill_tokens") is not None:
        return int(settings["distill_tokens"])
    if "max_iters" in settings or settings.get("distill") == 0 or not is_fitted:
        return 0
    config = source.config
    if not has_memory_for_a_sequence(config, settings, world_size):
        return 0
    token_count = int(AUTO_SECONDS * estimate_gpu_tokens_per_s(config, settings))
    token_count = min(token_count, int(AUTO_TOKENS_PER_PARAMETER * count_parameters(config)))
    if token_count and settings["dataset"]:
        if source.settings.get("dataset"):  # a nanogqa run is uptrained as it was trained
            return 0
        spec = source.tokenizer.spec
        corpus = prepare_corpus(settings["dataset"], spec, settings.get("text_key"), token_count)
        token_count = min(token_count, corpus.count_train_tokens())
    return token_count if token_count >= MIN_AUTO_TOKENS else 0


def round_down_to_power_of_two(number: float) -> int:
    return 1 << int(math.log2(max(1, number)))


def get_batch_defaults(config: GPTConfig, settings: Settings, world_size: int) -> Settings:
    """If `settings` has batch_size, accumulation keeps the size of a step."""
    block_size = max(1, settings["block_size"])  # TrainConfig refuses 0
    step_tokens = min(STEP_TOKENS_SCALE * math.sqrt(settings["distill_tokens"]), MAX_STEP_TOKENS)
    rank_batch_size = round_down_to_power_of_two(step_tokens / block_size / world_size)
    micro_batch_tokens = min(
        get_max_micro_batch_tokens(config, settings, world_size), MAX_MICRO_BATCH_TOKENS
    )
    batch_size = min(rank_batch_size, round_down_to_power_of_two(micro_batch_tokens / block_size))
    batch_size = settings.get("batch_size") or batch_size
    accumulation_steps = world_size * max(1, rank_batch_size // batch_size)
    return {"batch_size": batch_size, "gradient_accumulation_steps": accumulation_steps}


def get_optimizer_defaults(source: Checkpoint, is_fitted: bool) -> Settings:
    """The rates are in proportion to the weights' RMS, which differs tenfold between families."""
    config = source.config
    names = [name for name in source.weights if name.endswith("c_fc.weight")]  # no pool changes it
    sampled_names = names[:: max(1, len(names) // 4)] or ["wte.weight"]
    weight_rms = statistics.median(
        source.weights[name].float().square().mean().sqrt().item() for name in sampled_names
    )
    relative_lr = min(MAX_RELATIVE_LR, LR_SCALE / config.n_embd)
    learning_rate = relative_lr * weight_rms * (1 if is_fitted else UNFITTED_LR_FACTOR)
    return {
        "learning_rate": learning_rate,
        "muon_lr": learning_rate * math.sqrt(config.n_embd),  # for the same RMS as AdamW's update
        "optimizer": "muon",
        "muon_momentum": 0.9,
        "weight_decay": 0.0,
        "dropout": 0.0,
    }


def get_defaults(
    source: Checkpoint, settings: Settings, is_fitted: bool, world_size: int
) -> Settings:
    """`settings` has distill_tokens, block_size and the keys that the user set."""
    config = source.config
    if not has_memory_for_a_sequence(config, settings, world_size):
        log_message(
            f"Distillation may run out of memory: it takes about {BYTES_PER_PARAMETER} bytes per "
            "parameter, besides activations. Try --shard=True on several GPUs, or --recompute=True."
        )
    defaults = get_batch_defaults(config, settings, world_size)
    save_tokens = SAVE_SECONDS * world_size * estimate_gpu_tokens_per_s(config, settings)
    save_steps = int(save_tokens / count_step_tokens(defaults | settings))
    defaults["eval_interval"] = max(MIN_EVAL_INTERVAL, save_steps)
    defaults["warmup_iters"] = min(count_steps(defaults | settings) // 10, MAX_WARMUP_STEPS)
    return defaults | get_optimizer_defaults(source, is_fitted)


def count_step_tokens(settings: Settings) -> int:
    sequence_count = settings["batch_size"] * settings["gradient_accumulation_steps"]
    return max(1, sequence_count * settings["block_size"])  # TrainConfig refuses 0


def count_steps(settings: Settings) -> int:
    """The max_iters that covers settings["distill_tokens"]."""
    return math.ceil(settings["distill_tokens"] / count_step_tokens(settings))
