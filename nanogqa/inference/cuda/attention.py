"""Launches the attention kernels for a prefill or a decode step, one layer at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanogqa.inference.attention_backend import AttentionBackend
from nanogqa.inference.cache import BatchCache, BatchLayerCache
from nanogqa.inference.cuda import attention_kernels as kernels
from nanogqa.inference.cuda import tiles
from nanogqa.inference.cuda.pdl import get_pdl_options
from nanogqa.inference.engine import Segment
from nanogqa.model import GPT, CausalSelfAttention

LAYOUT_WORDS = 6  # an even count keeps each layer's entry aligned to 16 bytes


class Positions(NamedTuple):
    """Where each token is in its sequence, and which row of `rope_table` rotates it."""

    values: Tensor
    rope_table: Tensor | None
    rope_rows: Tensor


def describe_cache(cache: BatchCache) -> Tensor:
    """For each layer (2, B, g, S, slot): its address, three byte strides and slot 0's position."""
    entries = []
    for layer in cache.allocated_layers:
        if not layer.data[0, 0, 0].is_contiguous() or layer.data.data_ptr() % 16:
            raise ValueError("each layer of the KV cache must be aligned, with contiguous heads")
        byte_strides = [stride * layer.data.itemsize for stride in layer.data.stride()[:3]]
        entries.append([layer.data.data_ptr(), *byte_strides, layer.shared_length, 0])
    return torch.tensor(entries)


class FusedAttention:
    """The arguments that all attention kernels of one model share."""

    def __init__(self, model: GPT, cache_dtype: torch.dtype, pdl: bool) -> None:
        self.config = model.config
        self.pdl = pdl
        self.group_size = self.config.n_head // self.config.n_kv_head
        self.head_pad = tiles.get_head_pad(self.config)
        self.shape_constants = {
            "N_HEAD": self.config.n_head,
            "N_KV_HEAD": self.config.n_kv_head,
            "D": self.config.head_dim,
            "D_PAD": self.head_pad,
            "CACHE_DTYPE": getattr(tl, str(cache_dtype).removeprefix("torch.")),
        }
        self.causal_tile = tiles.get_causal_tile(model, cache_dtype)
        self.tokens_per_tile = self.causal_tile.rows // self.group_size

    def get_norm_weights(self, attn: CausalSelfAttention) -> tuple[Tensor | None, Tensor | None]:
        return (attn.q_norm.weight, attn.k_norm.weight) if self.config.qk_norm else (None, None)

    def allocate_output(self, qkv: Tensor) -> Tensor:
        return qkv.new_empty(len(qkv), self.config.n_head * self.config.head_dim)

    def launch_causal(
        self,
        attn: CausalSelfAttention,
        qkv: Tensor,
        positions: Positions,
        query_tiles: Tensor,
        layout: Tensor,
        out: Tensor,
        lse: Tensor | None,
        splits: range,
    ) -> None:
        """Compute `splits`, which are the last of each head's splits in `out`."""
        kernels.causal_attention_kernel[len(query_tiles) * self.config.n_kv_head, len(splits)](
            qkv,
            positions.values,
            query_tiles,
            layout,
            positions.rope_table,
            positions.rope_rows,
            self.get_norm_weights(attn)[0],
            out,
            lse,
            self.config.norm_eps,
            splits.start,
            splits.stop,
            ROWS=self.causal_tile.rows,
            KEYS=self.causal_tile.keys,
            num_warps=self.causal_tile.warps,
            num_stages=self.causal_tile.stages,
            **self.shape_constants,
            **get_pdl_options(self.pdl),
        )


class PrefillAttention(FusedAttention):
    """Causal attention for the tokens of several segments, packed without padding."""

    def __init__(self, model: GPT, cache: BatchCache, segments: Sequence[Segment]) -> None:
        super().__init__(model, cache.dtype, pdl=False)
        query_tiles = []
        ranges = []
        first_token = 0
        for segment in segments:
            length = len(segment.tokens)
            for offset in range(0, length, self.tokens_per_tile):
                count = min(self.tokens_per_tile, length - offset)
                key_count = segment.start + offset + count
                query_tiles.append((first_token + offset, count, segment.row, key_count))
            ranges.append(torch.arange(segment.start, segment.start + length))
            first_token += length
        query_tiles.reverse()  # the tiles with the most keys start first
        positions = torch.cat(ranges).to(model.device, non_blocking=True)
        # A segment that needs LongRoPE's long factors before short_context is alone in its chunk.
        rope_table = model.get_rope_table(min(len(segment.tokens) for segment in segments))
        self.positions = Positions(positions, rope_table, positions)
        self.query_tiles = torch.tensor(query_tiles).to(model.device, non_blocking=True)
        self.layouts = describe_cache(cache).to(model.device, non_blocking=True)

    def __call__(self, attn: CausalSelfAttention, qkv: Tensor) -> Tensor:
        layout = self.layouts[attn.layer_index]
        kernels.append_kernel[(len(self.query_tiles) * self.config.n_kv_head,)](
            qkv,
            self.positions.values,
            self.query_tiles,
            layout,
            self.positions.rope_table,
            self.get_norm_weights(attn)[1],
            self.config.norm_eps,
            TOKENS=16,
            **self.shape_constants,
        )
        out = self.allocate_output(qkv)
        self.launch_causal(attn, qkv, self.positions, self.query_tiles, layout, out, None, range(1))
        return out


class DecodeAttention(FusedAttention):
    """Attention for one new token in each sequence. Its buffers keep their addresses."""

    def __init__(self, model: GPT, batch_size: int, plan: tiles.DecodePlan, pdl: bool) -> None:
        super().__init__(model, plan.cache_dtype, pdl)
        self.batch_size = batch_size
        self.plan = plan
        shape = 2, self.config.n_layer, LAYOUT_WORDS  # for the own and the shared tokens
        self.layouts = torch.zeros(shape, dtype=torch.long, device=model.device)
        self.query_tiles = self.layouts.new_zeros(triton.cdiv(batch_size, self.tokens_per_tile), 4)

    def bind_cache(self, cache: BatchCache) -> None:
        """Point the kernels at a cache."""
        self.layouts[0].copy_(describe_cache(cache), non_blocking=True)
        if self.plan.shared_splits:
            self.layouts[1].copy_(describe_cache(cache.view_shared()), non_blocking=True)
            query_tiles = [
                (first, min(self.tokens_per_tile, self.batch_size - first), 0, cache.shared_length)
                for first in range(0, self.batch_size, self.tokens_per_tile)
            ]
            self.query_tiles.copy_(torch.tensor(query_tiles), non_blocking=True)

    def __call__(self, attn: CausalSelfAttention, qkv: Tensor, positions: Positions) -> Tensor:
        config = self.config
        tile = self.plan.tile
        own_layout, shared_layout = self.layouts[:, attn.layer_index]
        total_splits = self.plan.splits + self.plan.shared_splits
        head_count = len(qkv) * config.n_head
        out = self.allocate_output(qkv)
        partial = out
        lse = None
        if total_splits > 1:
            partial = qkv.new_empty(head_count, total_splits, config.head_dim, dtype=torch.float32)
            lse = partial.new_empty(head_count, total_splits)
        kernels.decode_attention_kernel[len(qkv) * config.n_kv_head, self.plan.splits](
            qkv,
            positions.values,
            own_layout,
            positions.rope_table,
            positions.rope_rows,
            *self.get_norm_weights(attn),
            partial,
            lse,
            config.norm_eps,
            total_splits,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self.shape_constants,
            **get_pdl_options(self.pdl),
        )
        if self.plan.shared_splits:
            splits = range(self.plan.splits, total_splits)
            self.launch_causal(
                attn, qkv, positions, self.query_tiles, shared_layout, partial, lse, splits
            )
        if total_splits > 1:
            splits_pad = triton.next_power_of_2(total_splits)
            kernels.combine_kernel[(head_count,)](
                partial,
                lse,
                out,
                total_splits,
                SPLITS_PAD=splits_pad,
                D=config.head_dim,
                D_PAD=self.head_pad,
                num_warps=min(8, triton.cdiv(splits_pad * self.head_pad, 1024)),
                **get_pdl_options(self.pdl),
            )
        return out


def create_attention_backend(model: GPT, cache: BatchCache) -> AttentionBackend:
    """The decode kernels for this cache, to run between the model's own modules."""
    batch_size = cache.allocated_layers[0].data.size(1)
    attention = DecodeAttention(model, batch_size, tiles.get_decode_plan(model, cache), pdl=False)
    attention.bind_cache(cache)
    rows = torch.arange(batch_size, device=model.device)

    def attend(
        attn: CausalSelfAttention, qkv: Tensor, rope: Tensor | None, pos: Tensor, _: BatchLayerCache
    ) -> Tensor:
        positions = Positions(pos.contiguous(), None if rope is None else rope.contiguous(), rows)
        return attention(attn, qkv[:, 0].contiguous(), positions)[:, None]

    return torch.compiler.disable(attend)  # the compiler cannot see the cache behind the layouts
