"""Muon for the blocks' matrices and fused AdamW for the rest, or AdamW for everything.

Muon (Keller Jordan et al. 2024) updates a matrix with its orthogonalized momentum. Q, K and V count
as separate matrices, so the size of the update per weight is the same for every n_kv_head.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nanogqa.model import GPT
from nanogqa.training.config import RunConfig
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.sharding import (
    copy_from_rank_zero,
    gather_full_tensor,
    gather_to_rank_zero,
    get_local_shard,
    is_sharded,
    select_local_shard,
)

ParamGroup = dict[str, Any]
ADAMW_STATE_KEYS = {"m": "exp_avg", "v": "exp_avg_sq", "step": "step"}  # checkpoint key: torch's


def orthogonalize(x: Tensor) -> Tensor:
    """Move the singular values of each matrix of x (n, rows, columns) toward 1 (Newton-Schulz)."""
    is_tall = x.size(1) > x.size(2)
    for iteration in range(4):
        gram = x.mT @ x if is_tall else x @ x.mT
        if iteration == 0:  # gram's norm bounds the spectrum more tightly than x's: one step fewer
            norm = torch.linalg.matrix_norm(gram, keepdim=True, dtype=torch.float32) + 1e-24
            x = x * norm.rsqrt().to(x.dtype)
            gram = gram * norm.reciprocal().to(x.dtype)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factors = (x, polynomial) if is_tall else (polynomial, x)
        x = torch.baddbmm(x, *factors, beta=3.4445)
    return x


def get_muon_row_splits(model: GPT) -> dict[Tensor, list[int]]:
    """For each linear weight in the blocks, the row counts of the matrices that it concatenates."""
    row_splits: dict[Tensor, list[int]] = {}
    for block in model.h:
        layers = [item for item in block.named_modules() if isinstance(item[1], nn.Linear)]
        # Checkpoints store the momentum in this order, with a block's output projections last.
        for path, layer in sorted(layers, key=lambda item: item[0].endswith("c_proj")):
            parent_path, _, name = path.rpartition(".")
            config = getattr(block.get_submodule(parent_path), "config", model.config)
            fused_sizes = {"c_attn": config.qkv_sizes, "c_fc": [config.n_hidden] * 2}.get(name, [])
            row_count = len(layer.weight)
            row_splits[layer.weight] = fused_sizes if sum(fused_sizes) == row_count else [row_count]
    return row_splits


def split_by_shape(
    tensors: Iterable[Tensor], row_splits: Iterable[list[int]]
) -> list[list[Tensor]]:
    """Split each tensor into views of its matrices, and group the views by shape."""
    groups = defaultdict(list)
    for tensor, row_counts in zip(tensors, row_splits, strict=True):
        for matrix in tensor.split(row_counts):
            groups[matrix.shape].append(matrix)
    return list(groups.values())


def get_gradient(parameter: Tensor) -> Tensor:
    """Zeros for a parameter that the forward pass did not use."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class MuonAdamW(torch.optim.Optimizer):
    """Each group's `lr` is AdamW's, as a float or a tensor. Its update, but not its weight decay,
    is also multiplied by `lr_scale`. The state is sharded like the parameters. `step` overwrites
    the gradients."""

    def __init__(
        self, model: GPT, cfg: RunConfig, dtype: torch.dtype, distributed: DistributedContext
    ) -> None:
        self.distributed = distributed
        self.newton_schulz_dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self.row_splits = get_muon_row_splits(model) if cfg.optimizer == "muon" else {}
        self.adamw_parameters = [p for p in model.parameters() if p not in self.row_splits]

        adamw_options = {"algorithm": "adamw", "betas": (cfg.beta1, cfg.beta2), "lr_scale": 1.0}
        # A row of an untied embedding has a gradient only when its token occurs, so it needs a
        # higher lr. Its weight decay per step stays that of the other matrices.
        embedding = model.wte.weight
        embedding_lr_scale = 1.0 if model.config.tie_embeddings else cfg.embedding_lr_scale
        matrices = [p for p in self.adamw_parameters if p.dim() > 1 and p is not embedding]
        vectors = [p for p in self.adamw_parameters if p.dim() <= 1]
        groups: list[ParamGroup] = [
            {"params": [embedding], **adamw_options, "lr_scale": embedding_lr_scale},
            {"params": matrices, **adamw_options},
            {"params": vectors, **adamw_options, "weight_decay": 0.0},  # as in nanoGPT
        ]
        # Muon gathers a whole group at once. Under FSDP, that is limited to one block per rank.
        block_count = distributed.world_size if is_sharded(model.wte.weight) else len(model.h)
        group_size = max(1, block_count * len(self.row_splits) // len(model.h))
        lr_scale = (cfg.muon_lr or 0) / cfg.learning_rate
        muon_options = {"algorithm": "muon", "momentum": cfg.muon_momentum, "lr_scale": lr_scale}
        groups += [
            {"params": list(p), **muon_options} for p in batched(self.row_splits, group_size)
        ]
        super().__init__(groups, {"lr": cfg.learning_rate, "weight_decay": cfg.weight_decay})

        for parameter in self.row_splits:
            self.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
        for parameter in self.adamw_parameters:
            self.state[parameter] = {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": torch.zeros((), device=parameter.device),
            }

    def add_param_group(self, param_group: ParamGroup) -> None:
        """The base class's method imports torch._dynamo, which adds about 2 s to every run."""
        self.param_groups.append(self.defaults | param_group)

    def get_local_state(self, group: ParamGroup, key: str) -> list[Tensor]:
        return [get_local_shard(self.state[parameter][key]) for parameter in group["params"]]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["algorithm"] == "muon":
                self.step_muon(group)
            else:
                self.step_adamw(group)

    def step_adamw(self, group: ParamGroup) -> None:
        adamw(
            params=[get_local_shard(parameter) for parameter in group["params"]],
            grads=[get_local_shard(get_gradient(parameter)) for parameter in group["params"]],
            exp_avgs=self.get_local_state(group, "exp_avg"),
            exp_avg_sqs=self.get_local_state(group, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self.get_local_state(group, "step"),
            fused=True,
            lr=group["lr"] * group["lr_scale"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"] / group["lr_scale"],
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def step_muon(self, group: ParamGroup) -> None:
        parameters = group["params"]
        gradients = [get_gradient(parameter) for parameter in parameters]
        local_gradients = [get_local_shard(gradient) for gradient in gradients]
        momentum_buffers = self.get_local_state(group, "momentum_buffer")
        torch._foreach_lerp_(momentum_buffers, local_gradients, 1 - group["momentum"])
        torch._foreach_lerp_(local_gradients, momentum_buffers, group["momentum"])  # Nesterov

        updates = [gather_full_tensor(gradient) for gradient in gradients]
        for matrices in split_by_shape(updates, [self.row_splits[p] for p in parameters]):
            batch = torch.stack(matrices).to(self.newton_schulz_dtype)  # (n, rows, columns)
            batch = self.distributed.map_across_ranks(orthogonalize, batch)
            aspect_scale = max(1, batch.size(1) / batch.size(2)) ** 0.5
            torch._foreach_copy_(matrices, list(batch))
            torch._foreach_mul_(matrices, group["lr"] * group["lr_scale"] * aspect_scale)

        weights = [get_local_shard(parameter) for parameter in parameters]
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, list(map(select_local_shard, updates, parameters)))

    def gather_full_state(self) -> dict[str, list[Tensor]]:
        """The state in the checkpoint's format, on rank 0. Every rank must call this."""
        buffers = [gather_to_rank_zero(self.state[p]["momentum_buffer"]) for p in self.row_splits]
        groups = split_by_shape(buffers, self.row_splits.values())
        full_state = {"momentum": [torch.stack(matrices) for matrices in groups]}
        for saved_key, key in ADAMW_STATE_KEYS.items():
            tensors = [self.state[parameter][key] for parameter in self.adamw_parameters]
            full_state[saved_key] = [gather_to_rank_zero(tensor) for tensor in tensors]
        return full_state

    def load_full_state(self, full_state: dict[str, list[Tensor]]) -> None:
        """The inverse of `gather_full_state`. `full_state` is empty on all but rank 0."""
        saved_matrices = {stack.shape[1:]: iter(stack) for stack in full_state.get("momentum", [])}
        for parameter, row_counts in self.row_splits.items():
            saved = None
            if full_state:
                shapes = [torch.Size([row_count, parameter.size(1)]) for row_count in row_counts]
                saved = torch.cat([next(saved_matrices[shape]) for shape in shapes])
            copy_from_rank_zero(self.state[parameter]["momentum_buffer"], saved, self.distributed)
        for saved_key, key in ADAMW_STATE_KEYS.items():
            for index, parameter in enumerate(self.adamw_parameters):
                saved = full_state[saved_key][index] if full_state else None
                copy_from_rank_zero(self.state[parameter][key], saved, self.distributed)
