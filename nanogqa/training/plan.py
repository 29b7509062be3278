"""Resolves the system settings that are auto, and refuses a run that cannot fit in memory."""

import math
from dataclasses import dataclass

import torch

from nanogqa.formats.architecture import Probe
from nanogqa.model import GPTConfig, get_divisors
from nanogqa.training.attention_kernel import has_explicit_mask
from nanogqa.training.chunked_loss import get_chunk_size, is_chunked_loss_exact
from nanogqa.training.config import RunConfig, count_planned_tokens
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.fsdp import accepts_bfloat16_blocks
from nanogqa.training.init_from import RunInit
from nanogqa.training.recompute import is_recompute_exact
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.sizes import count_block_activations, count_parameters, count_training_flops

MAX_CPU_LOGITS = 2**26  # elements per micro-batch. A larger micro-batch is no faster on a CPU
MAX_CPU_ACTIVATIONS = 2**27  # elements saved per sequence, above which recompute is the default
MIN_FLOPS_TO_COMPILE = {"cuda": 1e16, "cpu": 1e14}  # per rank: several minutes of training
# Per layer and micro-batch: about what an H100 computes while Python launches a layer's kernels.
MAX_GRAPH_FLOPS = 5e11
MAX_GRAPH_MICRO_BATCHES = 16  # bounds the graph's size, and the delay of a stop signal
GRAPH_MEMORY_FACTOR = 8  # a graph keeps its memory, and verifying it copies the training state


@dataclass
class RunPlan:
    """What depends on the hardware and the world size. A resumed run computes it again."""

    dtype: torch.dtype  # for autocast
    world_size: int
    micro_batch_size: int  # sequences per forward pass, for the whole global batch
    micro_batch_count: int  # per rank and step
    eval_sequence_count: int  # over all ranks; 0: the whole split
    compile: bool
    shard: bool
    recompute: bool
    copy_activations: bool = False  # model.py modifies tensors that the backward pass needs
    loss_chunk_size: int = 0  # the tokens whose logits exist at once; 0: the whole micro-batch
    gather_bfloat16: bool = False  # the dtype of the blocks' weights under FSDP; otherwise float32
    cuda_graph: bool = False
    cudnn_attention: bool = False
    memory_bytes: float = 0  # a lower bound for each rank

    def split_batch(self, batch_size: int) -> tuple[int, int]:
        """Each rank's micro-batch count and size. `batch_size` is rounded up to suit the ranks."""
        rank_batch_size = math.ceil(batch_size / self.world_size)
        size = find_largest_divisor(rank_batch_size, self.micro_batch_size)
        return rank_batch_size // size, size


def find_largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in get_divisors(number) if divisor <= limit)


def get_max_micro_batch_size(cfg: RunConfig, config: GPTConfig, device: torch.device) -> int:
    if device.type != "cpu":
        return cfg.batch_size
    return min(cfg.batch_size, max(1, MAX_CPU_LOGITS // (cfg.block_size * config.vocab_size)))


def get_rank_batch_size(global_batch_size: int, world_size: int) -> int:
    if global_batch_size % world_size:
        raise ValueError(
            f"the number of processes, {world_size}, must divide batch_size x "
            f"gradient_accumulation_steps = {global_batch_size}: choose from "
            f"{', '.join(map(str, get_divisors(global_batch_size)))}"
        )
    return global_batch_size // world_size


def should_recompute(config: GPTConfig, sequence_length: int, device: torch.device) -> bool:
    activation_count = sequence_length * config.n_layer * count_block_activations(config)
    return device.type == "cpu" and activation_count > MAX_CPU_ACTIVATIONS


def should_compile(cfg: RunConfig, config: GPTConfig, distributed: DistributedContext) -> bool:
    """Uses FLOPs instead of wall time, so that the choice is deterministic."""
    token_count = count_planned_tokens(cfg) // distributed.world_size
    flops = token_count * count_training_flops(config, cfg.block_size)
    return flops > MIN_FLOPS_TO_COMPILE.get(distributed.device.type, math.inf)


def has_teacher(cfg: RunConfig, init: RunInit) -> bool:
    return bool(init.teacher or (init.needs_conversion and cfg.distill))


def select_loss_chunk_size(
    cfg: RunConfig, config: GPTConfig, init: RunInit, plan: RunPlan, device: torch.device
) -> int:
    """Without a teacher, torch.compile fuses the loss and keeps no float32 logits."""
    chunk_size = get_chunk_size(config, device)
    is_fused = plan.compile and not has_teacher(cfg, init)
    if is_fused or plan.micro_batch_size * cfg.block_size <= chunk_size:
        return 0
    return chunk_size


def should_use_graph(
    cfg: RunConfig, config: GPTConfig, plan: RunPlan, distributed: DistributedContext
) -> bool:
    """The float16 scaler reads the gradients on the host, and `recompute` the generator's state."""
    device = distributed.device
    token_count = plan.micro_batch_size * cfg.block_size
    flops = token_count * count_training_flops(config, cfg.block_size) / config.n_layer
    return (
        device.type == "cuda"
        and distributed.world_size == 1
        and plan.dtype != torch.float16
        and not (plan.recompute or plan.copy_activations)
        and flops < MAX_GRAPH_FLOPS
        and plan.micro_batch_count <= MAX_GRAPH_MICRO_BATCHES
        and GRAPH_MEMORY_FACTOR * plan.memory_bytes < hardware.get_total_memory(device)
    )


def should_use_cudnn(config: GPTConfig, plan: RunPlan, device: torch.device) -> bool:
    """For large, causal steps on Hopper, whose instructions PyTorch's flash kernel does not use."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and not plan.cuda_graph and not has_explicit_mask(config)


def estimate_activation_bytes(config: GPTConfig, token_count: int, plan: RunPlan) -> int:
    """A lower bound for a micro-batch: the saved activations, and the logits twice in float32."""
    per_block = count_block_activations(config)
    if plan.recompute:
        per_token = config.n_layer * 2 * config.n_embd + per_block
    else:
        per_token = config.n_layer * per_block
    logit_count = (plan.loss_chunk_size or token_count) * config.vocab_size
    return token_count * per_token * plan.dtype.itemsize + 8 * logit_count


def estimate_memory(
    cfg: RunConfig, config: GPTConfig, init: RunInit, plan: RunPlan, distributed: DistributedContext
) -> dict[str, float]:
    """Lower bounds for each rank, in bytes. Pooling has its own check."""
    bytes_per_parameter = 4 / (distributed.world_size if plan.shard else 1)
    weight_bytes = bytes_per_parameter * count_parameters(config)
    required_bytes = {}
    if cfg.max_iters and not cfg.eval_only:
        required_bytes["weights"] = 3 * weight_bytes  # with gradients and momentum
        if has_teacher(cfg, init):
            teacher_config = init.teacher.config if init.teacher else config
            required_bytes["teacher"] = bytes_per_parameter * count_parameters(teacher_config)
        token_count = plan.micro_batch_size * cfg.block_size
        required_bytes["activations"] = estimate_activation_bytes(config, token_count, plan)
    elif not init.needs_conversion:
        required_bytes["weights"] = weight_bytes
    return required_bytes


def check_memory(
    cfg: RunConfig, config: GPTConfig, init: RunInit, plan: RunPlan, distributed: DistributedContext
) -> None:
    """Raise MemoryError if a lower bound exceeds the device's memory."""
    remedy = (
        "Lower batch_size (and raise gradient_accumulation_steps) or block_size, or try "
        "--recompute=True, or --shard=True on several GPUs."
    )
    required_bytes = estimate_memory(cfg, config, init, plan, distributed)
    hardware.require_memory(distributed.device, remedy, **required_bytes)


def adapt_to_model_edits(plan: RunPlan, cfg: RunConfig, config: GPTConfig, init: RunInit) -> None:
    """Test a narrow copy of the model for the edits of model.py that affect training."""
    probe = Probe(config)
    if not probe.is_cache_consistent():
        log_message(
            "model.py gives other logits with a cache than without, so samples will not come "
            "from the model that is being trained. See docs/architecture.md."
        )
    if probe.modifies_saved_activations():
        log_message(
            "model.py changes activations in place, so training keeps copies of them and runs "
            "without torch.compile, which is slower."
        )
        plan.copy_activations = True
        plan.compile = False
    if plan.recompute and (plan.copy_activations or not is_recompute_exact(config)):
        if cfg.recompute:
            raise ValueError(
                "recompute=True changes this model's gradients, because model.py modifies a "
                "tensor or other state after a block has read it. Pass new values between blocks "
                "as arguments and return values, or set --recompute=False."
            )
        plan.recompute = False
    if plan.loss_chunk_size and not is_chunked_loss_exact(
        config, has_teacher(cfg, init), plan.copy_activations
    ):
        log_message(
            "model.py's loss is not a mean over tokens within GPT.compute_loss, so training "
            "computes all logits of a micro-batch at once, which takes more memory."
        )
        plan.loss_chunk_size = 0
    if plan.gather_bfloat16 and not accepts_bfloat16_blocks(config):
        log_message("model.py's blocks need float32 weights, so FSDP gathers twice the bytes.")
        plan.gather_bfloat16 = False


def plan_run(
    cfg: RunConfig, config: GPTConfig, init: RunInit, distributed: DistributedContext
) -> RunPlan:
    device = distributed.device
    rank_batch_size = get_rank_batch_size(cfg.global_batch_size, distributed.world_size)
    size_limit = get_max_micro_batch_size(cfg, config, device)
    micro_batch_size = find_largest_divisor(rank_batch_size, size_limit)
    auto_recompute = should_recompute(config, cfg.block_size, device)
    plan = RunPlan(
        dtype=hardware.select_dtype(cfg.dtype, device, training=True),
        world_size=distributed.world_size,
        micro_batch_size=micro_batch_size,
        micro_batch_count=rank_batch_size // micro_batch_size,
        eval_sequence_count=cfg.eval_iters * cfg.batch_size,
        compile=should_compile(cfg, config, distributed) if cfg.compile is None else cfg.compile,
        shard=cfg.shard and distributed.world_size > 1,
        recompute=auto_recompute if cfg.recompute is None else cfg.recompute,
    )
    plan.loss_chunk_size = select_loss_chunk_size(cfg, config, init, plan, device)
    check_memory(cfg, config, init, plan, distributed)
    if cfg.max_iters and not cfg.eval_only:
        if plan.shard and plan.dtype == torch.float16:
            raise ValueError("shard=True needs dtype=bfloat16 or float32, not float16")
        plan.gather_bfloat16 = plan.shard and plan.dtype == torch.bfloat16
        adapt_to_model_edits(plan, cfg, config, init)
        plan.memory_bytes = sum(estimate_memory(cfg, config, init, plan, distributed).values())
        plan.cuda_graph = should_use_graph(cfg, config, plan, distributed)
        plan.cudnn_attention = should_use_cudnn(config, plan, device)
    return plan
