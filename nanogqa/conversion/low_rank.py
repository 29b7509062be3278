"""Closed-form low-rank fusion of a layer's K/V heads, for whitened inputs.

A head affects the output only through a projection: Q for a key, O for a value. So a group's best
shared head comes from one eigendecomposition, and the map from it to each original head is folded
into that projection. This follows activation-aware low-rank compression (Yu et al., arXiv
2406.07056) and the weighted head fusion of github.com/StefanOjanen/hubs-for-free.

Shapes: H source K/V heads of d rows, in P independent subspaces; m rows in a head's projection;
C n_embd; g groups of n heads.
"""

from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from nanogqa.conversion.preconditioner import AttentionWeights
from nanogqa.model import GPTConfig


class WeightedHeads:
    """A layer's keys or values, real or complex, in the metric of their effect on the output."""

    def __init__(self, heads: Tensor, projections: Tensor, importance: Tensor) -> None:
        """`heads` is (P, H, d, C), `projections` is (P, H, m, d), and `importance` is (P, H)."""
        self.projections = projections
        self.head_count = heads.size(1)
        self.head_dim = heads.size(2)
        metric = projections.mH @ projections
        metric = metric / (projections.abs().square().sum((2, 3), keepdim=True) + 1e-30)
        identity = torch.eye(self.head_dim, device=metric.device)
        metric = (metric + 1e-9 * identity) * importance[..., None, None]
        self.metric_root = torch.linalg.cholesky(metric, upper=True)
        self.weighted_heads = self.metric_root @ heads

    def compute_pair_errors(self) -> Tensor:
        """(H, H): the squared error of fusing each pair of heads into one."""
        H = self.head_count
        rows = self.weighted_heads.flatten(1, 2)
        gram = rows @ rows.mH
        errors = torch.zeros(H, H, device=gram.device)
        row_indices = torch.arange(rows.size(1), device=gram.device).view(H, self.head_dim)
        for i in range(1, H):  # one batch of eigenvalue problems: head i with each earlier head
            pairs = torch.cat([row_indices[:i], row_indices[i].expand(i, -1)], dim=1)  # (i, 2d)
            eigenvalues = torch.linalg.eigvalsh(gram[:, pairs[:, :, None], pairs[:, None]])
            errors[i, :i] = eigenvalues[..., : self.head_dim].sum((0, 2))
        return (errors + errors.T).cpu()

    def fuse_groups(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """For groups (g, n), the shared heads (P, g, d, C) and new projections (P, g, n, m, d)."""
        d = self.head_dim
        stacked = self.weighted_heads[:, groups].flatten(2, 3)
        top_eigenvectors = torch.linalg.eigh(stacked @ stacked.mH).eigenvectors[..., -d:]
        maps = torch.linalg.solve(
            self.metric_root[:, groups], top_eigenvectors.unflatten(2, (-1, d))
        )
        shared_heads = top_eigenvectors.mH @ stacked
        projections = self.projections[:, groups] @ maps
        # Give a head's row and its projection the same RMS, so that one learning rate suits both.
        head_mean_square = shared_heads.abs().square().mean(3)
        projection_mean_square = projections.abs().square().mean((2, 3))
        scale = ((projection_mean_square + 1e-30) / (head_mean_square + 1e-30)) ** 0.25
        return shared_heads * scale[..., None], projections / scale[:, :, None, None]


def select_groups(pair_errors: Tensor, group_count: int) -> Tensor:
    """Groups (g, n) with a low sum of `pair_errors`, by pairwise swaps from adjacent heads."""

    def compute_total_error(order: Tensor) -> Tensor:
        groups = order.view(group_count, -1)
        return pair_errors[groups[:, :, None], groups[:, None]].sum()

    order = torch.arange(len(pair_errors))
    best_error = compute_total_error(order)
    tolerance = 1e-6 * pair_errors.abs().sum()
    improved = True
    while improved:
        improved = False
        for i, j in combinations(range(len(pair_errors)), 2):
            swapped = order.clone()
            swapped[[i, j]] = order[[j, i]]
            error = compute_total_error(swapped)
            if error < best_error - tolerance:
                order = swapped
                best_error = error
                improved = True
    return order.view(group_count, -1)


def convert_rotary_pairs_to_complex(heads: Tensor) -> Tensor:
    """(..., d, C) -> (d/2, ..., C): rows i and i + d/2 become one complex row."""
    real, imaginary = heads.chunk(2, dim=-2)
    return torch.complex(real, imaginary).movedim(-2, 0)


def convert_complex_to_rotary_pairs(heads: Tensor) -> Tensor:
    """(d/2, heads, C) -> (heads, d, C)."""
    heads = heads.movedim(0, 1)
    return torch.cat([heads.real, heads.imag], dim=1)


def fuse_kv_heads(
    weights: AttentionWeights, qkv_fisher: Tensor, config: GPTConfig, n_kv_head: int
) -> AttentionWeights:
    """The weights of a layer with `config`, reduced to `n_kv_head`. Query heads are reordered.

    `qkv_fisher` has one value for each row of `weights.qkv`.
    """
    H = config.n_kv_head
    d = config.head_dim
    C = config.n_embd
    q, k, v = weights.qkv.split(config.qkv_sizes)
    q = q.view(H, -1, d, C + 1)
    k = k.view(H, d, C + 1)
    v = v.view(H, d, C + 1)
    o = weights.output[:, :-1].T.reshape(H, -1, d, C)
    output_bias = weights.output[:, -1]
    has_rope = config.arch != "gpt2"
    if not has_rope:  # K's bias adds a constant to a query's scores, which softmax ignores
        k = F.pad(k[..., :C], (0, 1))
    if config.bias:  # attention probabilities sum to 1, so V's bias can move to O's
        output_bias = output_bias + torch.einsum("hqdc,hd->c", o, v[..., C])
        v = F.pad(v[..., :C], (0, 1))

    importance = qkv_fisher[-2 * H * d :].to(weights.qkv).sqrt()  # damps a noisy estimate
    k_importance, v_importance = (importance / (importance.mean() + 1e-30) + 1e-3).view(2, H, d)
    values = WeightedHeads(v[None], o.mT.flatten(1, 2)[None], v_importance.sum(1)[None])
    if has_rope:  # only a complex scalar per rotary pair commutes with RoPE, so P = d/2
        keys = WeightedHeads(
            convert_rotary_pairs_to_complex(k)[:, :, None],
            convert_rotary_pairs_to_complex(q).conj().flatten(2)[..., None],
            k_importance.view(H, 2, -1).sum(1).T,
        )
    else:
        keys = WeightedHeads(k[None], q.mT.flatten(1, 2)[None], k_importance.sum(1)[None])

    groups = torch.arange(H)[None]
    if n_kv_head > 1:
        groups = select_groups(keys.compute_pair_errors() + values.compute_pair_errors(), n_kv_head)
    k, q = keys.fuse_groups(groups)
    v, o = values.fuse_groups(groups)
    if has_rope:
        k = convert_complex_to_rotary_pairs(k[:, :, 0])
        q = convert_complex_to_rotary_pairs(q.conj().view(d // 2, -1, C + 1))
    else:
        q = q.unflatten(3, (-1, C + 1)).mT

    # K and V are rows of one matrix, with one learning rate, so give them the same norm.
    scale = float(k.norm() / v.norm())
    if not 1e-3 < scale < 1e3:  # K or V is zero
        scale = 1.0
    v = v * scale
    o = o.unflatten(3, (-1, C)).mT.reshape(-1, C).T / scale
    qkv = torch.cat([matrix.reshape(-1, C + 1) for matrix in (q, k, v)])
    return AttentionWeights(qkv, torch.cat([o, output_bias[:, None]], dim=1))
