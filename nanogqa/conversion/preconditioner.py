"""The basis in which an attention layer is fitted: whitened inputs and Fisher-weighted outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanogqa.model import Block, CausalSelfAttention

# Multiples of a second moment's diagonal that are added to it, against overfitting.
INPUT_DAMPING = 4.0
OUTPUT_DAMPING = 3.0
MAX_WHITENING_BATCH_COUNT = 17


class AttentionWeights(NamedTuple):
    """Matrices from `to_float64`, each with its bias as the last column."""

    qkv: Tensor  # of c_attn
    output: Tensor  # of c_proj


def to_float64(x: Tensor) -> Tensor:
    """A CUDA tensor stays on its GPU. Any other goes to the CPU, because MPS has no float64."""
    return x.double() if x.is_cuda else x.cpu().double()


def get_affine_matrix(layer: nn.Linear) -> Tensor:
    bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    return to_float64(torch.cat([layer.weight, bias[:, None]], dim=1))


def get_attention_weights(attn: CausalSelfAttention) -> AttentionWeights:
    return AttentionWeights(get_affine_matrix(attn.c_attn), get_affine_matrix(attn.c_proj))


def set_attention_weights(attn: CausalSelfAttention, weights: AttentionWeights) -> None:
    for layer, matrix in ((attn.c_attn, weights.qkv), (attn.c_proj, weights.output)):
        layer.weight.copy_(matrix[:, :-1])
        if layer.bias is not None:
            layer.bias.copy_(matrix[:, -1])


def compute_damped_root(moment: Tensor, damping: float) -> Tensor:
    """R, along the principal axes, such that R R' is `moment` plus `damping` times its diagonal."""
    moment = to_float64(moment)
    scale = (moment.diag() + 1e-3 * moment.diag().mean() + 1e-30).sqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(moment / scale / scale[:, None])
    return torch.mul(scale[:, None] * eigenvectors, (eigenvalues.clamp(min=0) + damping).sqrt())


def compute_unwhitening_matrix(block: Block, hidden_states: list[Tensor]) -> Tensor:
    """The affine map (C + 1, C + 1) from a whitened input to the attention layer's input."""
    stride = 1 + len(hidden_states) // MAX_WHITENING_BATCH_COUNT
    inputs = torch.cat([block.ln_1(x).flatten(0, 1) for x in hidden_states[::stride]])
    mean = inputs.mean(0) * (block.attn.c_attn.bias is not None)  # only a bias can absorb it
    inputs -= mean
    root = compute_damped_root(inputs.T @ inputs / len(inputs), INPUT_DAMPING)
    matrix: Tensor = torch.block_diag(root, root.new_ones(1))
    matrix[:-1, -1] = mean.to(matrix.device)
    return matrix


class Preconditioner:
    def __init__(self, block: Block, hidden_states: list[Tensor], output_fisher: Tensor) -> None:
        self.inverse_input_transform = compute_unwhitening_matrix(block, hidden_states)
        self.input_transform = self.inverse_input_transform.inverse()
        output_fisher = output_fisher / (output_fisher.trace() + 1e-30)
        self.output_transform = compute_damped_root(output_fisher, OUTPUT_DAMPING).T
        self.inverse_output_transform = self.output_transform.inverse()

    def apply(self, weights: AttentionWeights) -> AttentionWeights:
        """Weights that take transformed inputs and give transformed outputs."""
        return AttentionWeights(
            weights.qkv @ self.inverse_input_transform, self.output_transform @ weights.output
        )

    def invert(self, weights: AttentionWeights) -> AttentionWeights:
        return AttentionWeights(
            weights.qkv @ self.input_transform, self.inverse_output_transform @ weights.output
        )
