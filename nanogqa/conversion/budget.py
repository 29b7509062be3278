"""The size of a fit on a given device: its tokens and steps, and the FLOPs and bytes they take."""

from dataclasses import dataclass

import torch

from nanogqa.model import GPTConfig
from nanogqa.utils import hardware
from nanogqa.utils.sizes import count_attention_parameters, count_parameters, count_training_flops

# On a CPU. A GPU multiplies each by its `scale`.
TOKENS_PER_BATCH = 1024
MAX_LAYERWISE_TOKENS = 65536
MAX_HIDDEN_STATE_BYTES = 2**28  # of one model at one layer. It limits the tokens for wide models

GPU_BYTES_PER_SCALE = 9e9
MAX_SCALE = 8
MAX_STEP_SCALE = 4
MAX_DEFAULT_STEPS = 1024


def get_default_fit_steps(width: int) -> int:
    """Adam steps for each layer on a CPU. A wider model has slower steps and less data."""
    return min(512, 240 * 768 // width)


def get_device_scale(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return max(1, min(MAX_SCALE, int(hardware.get_total_memory(device) / GPU_BYTES_PER_SCALE)))


@dataclass(frozen=True)
class FitBudget:
    """Both sequence counts include a validation batch."""

    scale: int  # of the token counts, relative to a CPU's
    length: int  # of a sequence
    batch_size: int
    layer_steps: int  # Adam steps for each layer
    layerwise_sequence_count: int
    distillation_steps: int
    distillation_sequence_count: int

    @property
    def token_count(self) -> int:
        return (self.layerwise_sequence_count + self.distillation_sequence_count) * self.length

    def count_flops(self, config: GPTConfig) -> float:
        """Of the matrix products, without those that generate the text."""
        # Each of these three is a forward pass of one token.
        attention_flops = 2 * config.n_layer * count_attention_parameters(config)
        attention_flops += 4 * config.n_layer * config.n_head * config.head_dim * self.length
        head_flops = 2 * config.n_embd * config.vocab_size
        block_flops = count_training_flops(config, self.length) // 3 - head_flops
        batch_tokens = self.batch_size * self.length
        return (
            3 * attention_flops * self.layer_steps * batch_tokens
            + 4 * block_flops * self.layerwise_sequence_count * self.length  # two models, ridge
            + (4 * block_flops + 1.5 * head_flops) * self.distillation_steps * batch_tokens
        )

    def count_workspace_bytes(self, config: GPTConfig) -> int:
        """A lower bound, besides the model's weights."""
        C = config.n_embd
        token_bytes = 16 * C + 2 * config.n_hidden
        layerwise_bytes = self.layerwise_sequence_count * self.length * token_bytes
        return max(layerwise_bytes, 4 * config.n_layer * count_attention_parameters(config))

    def fits_on_device(self, config: GPTConfig, weight_itemsize: int, device: torch.device) -> bool:
        """Whether the whole model can stay there, with a wide margin for temporaries."""
        required_bytes = weight_itemsize * count_parameters(config)
        required_bytes += self.count_workspace_bytes(config)
        return 2 * required_bytes < hardware.get_total_memory(device)


def get_fit_budget(width: int, layer_steps: int | None, length: int, scale: int) -> FitBudget:
    if layer_steps is None:
        layer_steps = get_default_fit_steps(width) * min(scale, MAX_STEP_SCALE)
        layer_steps = min(layer_steps, MAX_DEFAULT_STEPS)
    batch_tokens = scale * TOKENS_PER_BATCH
    state_bytes = scale * MAX_HIDDEN_STATE_BYTES
    batch_size = max(1, batch_tokens // length)
    layerwise_tokens = min(
        scale * MAX_LAYERWISE_TOKENS, state_bytes // (4 * width), (layer_steps + 1) * batch_tokens
    )
    distillation_steps = layer_steps // 3
    max_batch_count = max(1, state_bytes // (2 * width * batch_size * length))
    return FitBudget(
        scale,
        length,
        batch_size,
        layer_steps,
        layerwise_sequence_count=max(4, layerwise_tokens // length),
        distillation_steps=distillation_steps,
        distillation_sequence_count=batch_size * (min(distillation_steps, max_batch_count) + 1),
    )
