"""Empirical Fisher information: second moments of the loss's gradient at each attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from nanogqa.conversion.layerwise import LayerwiseRunner, get_blocks, record_calls
from nanogqa.model import Block

MAX_LENGTH = 256  # short sequences bound the memory of the backward pass
MAX_BATCH_COUNT = 16


@dataclass
class FisherStatistics:
    qkv_diagonal: Tensor  # the diagonal at the output of c_attn
    output_matrix: Tensor  # the full (C, C) matrix at the output of c_proj


def rescale_gradients(grad: Tensor) -> Tensor:
    """Scale each token's gradient to the square root of its norm, and drop position 0.

    Otherwise the huge gradients of a few attention sinks would dominate the second moments.
    """
    grad = grad[:, 1:].flatten(0, 1).float()
    return grad / (grad.norm(dim=1, keepdim=True).sqrt() + 1e-30)


def backpropagate_block(
    runner: LayerwiseRunner, block: Block, inputs: list[Tensor], grads: list[Tensor]
) -> FisherStatistics:
    """Also replaces `grads`, the gradients at the block's output, with those at its input."""
    attn = block.attn
    qkv_diagonal = torch.zeros(attn.c_attn.out_features, device=runner.device)
    width = attn.c_proj.out_features
    output_matrix = torch.zeros(width, width, device=runner.device)
    for index, x in enumerate(inputs):
        with (
            runner.enable_grad(),
            record_calls(attn.c_attn) as qkv_calls,
            record_calls(attn.c_proj) as output_calls,
        ):
            x = x.float().requires_grad_()
            y = runner.forward(block, x)
            activations = [x, qkv_calls[0].output, output_calls[0].output]
            grads[index], qkv_grad, output_grad = torch.autograd.grad(y, activations, grads[index])
        output_grad = rescale_gradients(output_grad)
        qkv_diagonal += rescale_gradients(qkv_grad).square().sum(0)
        output_matrix += output_grad.T @ output_grad
    return FisherStatistics(qkv_diagonal.cpu(), output_matrix.cpu())


def compute_fisher_statistics(
    runner: LayerwiseRunner, tokens: Tensor, batch_scale: int = 1
) -> list[FisherStatistics]:
    """For each layer. The forward pass keeps only block inputs, and the rest is recomputed."""
    blocks = get_blocks(runner.model)
    sequences = tokens[:, : MAX_LENGTH + 1].to(runner.device)
    batch_size = batch_scale * max(1, MAX_LENGTH // sequences.size(1))
    batches = sequences.split(batch_size)[:MAX_BATCH_COUNT]
    hidden_states = [[runner.embed(batch[:, :-1]) for batch in batches]]  # by layer, then by batch
    statistics = []
    with tqdm(desc="computing Fisher information", total=3 * len(blocks), leave=False) as progress:
        for block in map(runner.copy_to_device, blocks):
            hidden_states.append(
                [runner.forward(block, x.float()).to(runner.dtype) for x in hidden_states[-1]]
            )
            progress.update()
        grads: list[Tensor] = []
        for x, batch in zip(hidden_states.pop(), batches, strict=True):
            with runner.enable_grad():
                x = x.float().requires_grad_()
                logits = runner.compute_logits(x).flatten(0, 1)
                grads += torch.autograd.grad(F.cross_entropy(logits, batch[:, 1:].flatten()), x)
        for block in map(runner.copy_to_device, reversed(blocks)):
            statistics.append(backpropagate_block(runner, block, hidden_states.pop(), grads))
            progress.update(2)
    return statistics[::-1]
