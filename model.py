"""A GPT with one knob, `n_kv_head`, and the KV cache that the knob shrinks.

n_kv_head == n_head is multi-head attention (MHA), 1 is multi-query attention (MQA), and any other
divisor is grouped-query attention (GQA). Query head i reads K/V head i // (n_head // n_kv_head).

This file is the reference: each faster path computes what it computes, or falls back to it.
docs/architecture.md has example edits.
Shapes: B batch size, T new tokens, S keys, C n_embd, h query heads, g K/V heads, d head size.
"""

import logging
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# What rope_scaling needs for each rope_type. Without one, it is linear scaling or Llama 3's.
COMMON_ROPE_KEYS = "original_max_position_embeddings", "attention_factor"
ROPE_SCALING_KEYS = {
    "yarn": (*COMMON_ROPE_KEYS, "factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": (*COMMON_ROPE_KEYS, "short_factor", "long_factor"),
}


def get_divisors(n: int) -> list[int]:
    small_divisors = [i for i in range(1, math.isqrt(n) + 1) if n % i == 0]
    return sorted({*small_divisors, *(n // i for i in small_divisors)})


@dataclass
class GPTConfig:
    vocab_size: int = 50257  # tokens; in training, the tokenizer's
    block_size: int = 1024  # the context length, in tokens
    n_layer: int = 12  # blocks
    n_head: int = 12  # query heads
    n_kv_head: int = 0  # K/V heads; 0: n_head
    n_embd: int = 768  # width
    head_dim: int = 0  # 0: n_embd / n_head
    n_hidden: int = 0  # the MLP's width; 0: 4 n_embd for gpt2, 8/3 n_embd for llama
    arch: Literal["llama", "gpt2"] = "llama"  # RoPE, RMSNorm and SwiGLU, or GPT-2's blocks
    bias: bool = False  # biases everywhere, for arch=gpt2
    qkv_bias: bool = False  # biases on Q, K and V, as in Qwen2
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, as in Qwen3
    dropout: float = 0.0  # the dropout probability
    tie_embeddings: bool = True  # one matrix for the input and output embeddings
    norm_eps: float = 1e-5  # of every norm
    gelu: Literal["none", "tanh"] = "none"  # GELU's approximation; OpenAI's GPT-2 has tanh
    rope_theta: float = 10000.0  # RoPE's base
    rope_scaling: dict[str, Any] | None = None  # linear, Llama 3's, YaRN or LongRoPE

    def __post_init__(self) -> None:
        for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.arch not in ("llama", "gpt2"):
            raise ValueError(f"arch must be llama or gpt2, not {self.arch!r}")
        if self.arch == "llama" and self.bias:
            raise ValueError("llama blocks have no biases: use qkv_bias=True, or arch=gpt2")
        if not self.head_dim and self.n_embd % self.n_head:
            raise ValueError(f"n_head={self.n_head} must divide n_embd={self.n_embd}")
        self.n_kv_head = self.n_kv_head or self.n_head
        self.head_dim = self.head_dim or self.n_embd // self.n_head
        swiglu_width = 32 * math.ceil(self.n_embd / 12)  # 8/3 n_embd, rounded up
        self.n_hidden = self.n_hidden or (4 * self.n_embd if self.arch == "gpt2" else swiglu_width)
        if self.n_kv_head not in get_divisors(self.n_head):
            raise ValueError(
                f"n_kv_head={self.n_kv_head} must divide n_head={self.n_head}: "
                f"choose from {', '.join(map(str, get_divisors(self.n_head)))}"
            )
        if self.arch == "llama" and self.head_dim % 2:
            raise ValueError(f"RoPE needs an even head size (n_embd / n_head), not {self.head_dim}")
        scaling = self.rope_scaling or {}
        for key in ROPE_SCALING_KEYS.get(scaling.get("rope_type", ""), ()):
            if key not in scaling:
                raise ValueError(f"rope_scaling has rope_type={scaling['rope_type']} but no {key}")
            if key in ("short_factor", "long_factor") and 2 * len(scaling[key]) != self.head_dim:
                raise ValueError(f"{key} needs head_dim / 2 = {self.head_dim // 2} values")

    @property
    def short_context(self) -> int:
        """A longer sequence has LongRoPE's long factors at every position. At most block_size."""
        scaling = self.rope_scaling or {}
        if scaling.get("rope_type") != "longrope":
            return self.block_size
        return min(scaling["original_max_position_embeddings"], self.block_size)

    @property
    def qkv_sizes(self) -> list[int]:
        return [n * self.head_dim for n in (self.n_head, self.n_kv_head, self.n_kv_head)]

    @property
    def padded_vocab_size(self) -> int:
        return 64 * math.ceil(self.vocab_size / 64)  # tensor cores are faster on multiples of 64


def compute_yarn_ramp(config: GPTConfig, scaling: dict[str, Any]) -> Tensor:
    """0 for pairs that rotate beta_fast times in the original context, rising to 1 at beta_slow."""
    d = config.head_dim
    max_rotations = scaling["original_max_position_embeddings"] / (2 * math.pi)  # of pair 0
    first = d / 2 * math.log(max_rotations / scaling["beta_fast"], config.rope_theta)
    last = d / 2 * math.log(max_rotations / scaling["beta_slow"], config.rope_theta)
    if scaling["truncate"]:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    width = min(last, d - 1) - first
    return ((torch.arange(d // 2) - first) / (width or 0.001)).clamp(0, 1)


def compute_rope_frequencies(config: GPTConfig, is_long: bool = False) -> Tensor:
    """In transformers' order of operations: a position of 100,000 magnifies any rounding."""
    periods = config.rope_theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    frequencies = 1 / periods
    scaling = config.rope_scaling or {"factor": 1}
    if scaling.get("rope_type") == "longrope":
        return 1 / (torch.tensor(scaling["long_factor" if is_long else "short_factor"]) * periods)
    # YaRN and Llama 3 scale only the frequencies that make few rotations in the original context.
    if scaling.get("rope_type") == "yarn":
        unscaled_share = 1 - compute_yarn_ramp(config, scaling)
        scaled = 1 / (scaling["factor"] * periods)
        return scaled * (1 - unscaled_share) + frequencies * unscaled_share
    scaled = frequencies / scaling["factor"]
    if "low_freq_factor" not in scaling:
        return scaled
    rotations = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    ramp_width = scaling["high_freq_factor"] - scaling["low_freq_factor"]
    ramp = (rotations - scaling["low_freq_factor"]) / ramp_width
    return torch.lerp(scaled, frequencies, ramp.clamp(0, 1))


def build_rope_table(config: GPTConfig, is_long: bool = False) -> Tensor:
    """For each position, (cos, cos, -sin, sin) of its d/2 angles: (block_size, 2d), float32.

    LongRoPE's long factors apply from position short_context on, or everywhere if `is_long`.
    """
    pos = torch.arange(config.block_size).float()[:, None]
    angle = pos * torch.where(
        pos < config.short_context,
        compute_rope_frequencies(config, is_long),
        compute_rope_frequencies(config, is_long=True),
    )
    table = torch.cat([angle.cos(), angle.cos(), -angle.sin(), angle.sin()], dim=-1)
    return table.mul_((config.rope_scaling or {}).get("attention_factor", 1))


def rotate(x: Tensor, rope: Tensor | None) -> Tensor:
    """RoPE: rotate each pair (i, i + d/2) of x (B, heads, T, d) by its position's angle."""
    if rope is None:
        return x
    cos, sin = rope.to(x.dtype)[:, None].chunk(2, dim=-1)
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, dims=-1), sin)


@dataclass
class LayerCache:
    """One layer's preallocated KV cache. The caller owns it, and passes the positions."""

    data: Tensor  # (2, B, g, S, d) for keys and values; see CausalSelfAttention.cache_entry_shape

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def view(self, rows: slice, length: int) -> "LayerCache":
        """The same memory, restricted to some sequences and to their first `length` positions."""
        return LayerCache(self.data[:, rows, :, :length])

    def append(self, tensors: Sequence[Tensor], pos: Tensor) -> Sequence[Tensor]:
        """Write each tensor (B, g, T, d) at positions `pos` (B, T); return each as (B, g, S, d)."""
        rows = torch.arange(self.data.size(1), device=pos.device)[:, None]
        entries = torch.stack(list(tensors)).permute(1, 3, 0, 2, 4)  # (B, T, 2, g, d)
        self.data[:, rows, :, pos] = entries.to(self.data.dtype)
        return self.data.to(entries.dtype).unbind()


@dataclass
class KVCache:
    layers: Sequence[LayerCache | None]  # None for a layer that caches nothing

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers if layer)

    def view(self, rows: slice, length: int) -> "KVCache":
        return KVCache([layer and layer.view(rows, length) for layer in self.layers])


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """softmax(q k' / sqrt(d)) v, for q (B, h, T, d) over k and v (B, g, S, d).

    `mask` (B, T, S) is true where a query attends to a key. None is the causal mask, never built.
    """
    B, h, T, d = q.shape
    g = k.size(1)
    if mask is not None:  # fold each group into the query axis, so its K/V head is read only once
        q = q.reshape(B, g, h // g * T, d)
        mask = mask.repeat(1, h // g, 1)[:, None]
    elif g < h and q.dtype != torch.bfloat16:  # some kernels support GQA only in bfloat16
        k = k.repeat_interleave(h // g, dim=1)
        v = v.repeat_interleave(h // g, dim=1)
    y = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=k.size(1) < q.size(1)
    )
    return y.reshape(B, h, T, -1)


class CausalSelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, layer_index: int) -> None:
        super().__init__()
        self.config = config
        self.layer_index = layer_index
        qkv_bias = config.bias or config.qkv_bias
        self.c_attn = nn.Linear(config.n_embd, sum(config.qkv_sizes), bias=qkv_bias)
        self.c_proj = nn.Linear(config.n_head * config.head_dim, config.n_embd, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(config.head_dim, config.norm_eps)
            self.k_norm = nn.RMSNorm(config.head_dim, config.norm_eps)

    @property
    def cache_entry_shape(self) -> tuple[int, int, int] | None:
        """What this layer caches for each token, as (tensors, heads, size), or None for nothing."""
        return 2, self.config.n_kv_head, self.config.head_dim  # this is what GQA shrinks

    def forward(
        self, x: Tensor, rope: Tensor | None, pos: Tensor, cache: LayerCache | None
    ) -> Tensor:
        B, T, _ = x.shape
        config = self.config
        q, k, v = self.c_attn(x).split(config.qkv_sizes, dim=-1)
        q = q.view(B, T, config.n_head, config.head_dim).transpose(1, 2)  # (B, h, T, d)
        k = k.view(B, T, config.n_kv_head, config.head_dim).transpose(1, 2)  # (B, g, T, d)
        v = v.view(B, T, config.n_kv_head, config.head_dim).transpose(1, 2)  # (B, g, T, d)
        if config.qk_norm:  # under autocast, in the norm weights' float32
            q = self.q_norm(q.type_as(x)).type_as(v)
            k = self.k_norm(k.type_as(x)).type_as(v)
        q, k = rotate(q, rope), rotate(k, rope)
        if cache is not None:
            k, v = cache.append([k, v], pos)  # (B, g, S, d)
        query_pos = pos[:, :, None]
        key_pos = torch.arange(k.size(2), device=x.device)
        # For another mask, replace this whole line: training has no cache, and so takes the None.
        mask = None if cache is None else key_pos <= query_pos
        y = attend(q, k, v, mask, config.dropout if self.training else 0.0)
        return self.dropout(self.c_proj(y.transpose(1, 2).flatten(2)))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.n_hidden * (2 if config.arch == "llama" else 1)
        self.c_fc = nn.Linear(config.n_embd, width, bias=config.bias)
        self.c_proj = nn.Linear(config.n_hidden, config.n_embd, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.config.arch == "llama":
            gate, up = self.c_fc(x).chunk(2, dim=-1)
            x = F.silu(gate) * up
        else:
            x = F.gelu(self.c_fc(x), approximate=self.config.gelu)
        return self.dropout(self.c_proj(x))


def make_norm(config: GPTConfig) -> nn.RMSNorm | nn.LayerNorm:
    if config.arch == "llama":
        return nn.RMSNorm(config.n_embd, config.norm_eps)
    return nn.LayerNorm(config.n_embd, config.norm_eps, bias=config.bias)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.ln_1 = make_norm(config)
        self.attn = CausalSelfAttention(config, layer_index)
        self.ln_2 = make_norm(config)
        self.mlp = MLP(config)

    def forward(
        self, x: Tensor, rope: Tensor | None, pos: Tensor, cache: LayerCache | None
    ) -> Tensor:
        x = x + self.attn(self.ln_1(x), rope, pos, cache)
        x = x + self.mlp(self.ln_2(x))
        return x


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0  # 1: off

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise ValueError(f"need temperature >= 0, top_k >= 0 and 0 < top_p <= 1, not {self}")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-20 or self.top_k == 1  # logits / temperature could overflow

    def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Tokens (B, 1) for logits (B, vocab_size) and uniform random numbers (B, 1)."""
        if self.is_greedy:
            return logits.max(-1, keepdim=True).indices
        ids = None
        if 0 < self.top_k < logits.size(-1):
            logits, ids = logits.topk(self.top_k, sorted=False)
        probs = (logits.float() / self.temperature).softmax(-1)
        if self.top_p < 1:
            probs = self.apply_top_p(probs)
        cdf = probs.cumsum(-1)
        choice = torch.searchsorted(cdf, (1 - uniform) * cdf[:, -1:]).clamp(max=cdf.size(-1) - 1)
        return choice if ids is None else ids.gather(-1, choice)

    def apply_top_p(self, probs: Tensor) -> Tensor:
        """Zero all but the most probable tokens whose probabilities together reach top_p."""
        descending = probs.sort(descending=True).values
        last_kept = (descending.cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
        return probs.masked_fill(probs < descending.gather(-1, last_kept), 0)


class GPT(nn.Module):
    rope: Tensor | None
    long_rope: Tensor | None

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        is_gpt2 = config.arch == "gpt2"
        self.wte = nn.Embedding(config.padded_vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd) if is_gpt2 else None
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.ln_f = make_norm(config)
        self.lm_head = nn.Linear(config.n_embd, config.padded_vocab_size, bias=False)
        rope_table = None if is_gpt2 else build_rope_table(config)
        self.register_buffer("rope", rope_table, persistent=False)
        has_long_rope = not is_gpt2 and config.short_context < config.block_size
        long_rope_table = build_rope_table(config, is_long=True) if has_long_rope else None
        self.register_buffer("long_rope", long_rope_table, persistent=False)
        self.init_weights()
        if config.tie_embeddings:
            self.lm_head.weight = self.wte.weight

    def init_weights(self) -> None:
        """Normal weights with std = gain / sqrt(fan_in).

        c_proj is zero, so each block starts as the identity. A tied embedding is small, or the
        logit of the input token would dominate.
        """
        embedding_gain = 0.25 if self.config.tie_embeddings else 2.0
        gains = {"c_proj": 0.0, "lm_head": 0.25, "wte": embedding_gain, "wpe": embedding_gain}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                gain = gains.get(name.split(".")[-1], 1.0)
                nn.init.normal_(module.weight, std=gain / module.weight.size(1) ** 0.5)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def get_rope_table(self, token_count: int) -> Tensor | None:
        """The table for a pass over `token_count` tokens of each sequence.

        So a sequence past short_context must start with a pass over more than short_context tokens.
        """
        is_long = self.long_rope is not None and token_count > self.config.short_context
        return self.long_rope if is_long else self.rope

    def embed(self, idx: Tensor, pos: Tensor) -> tuple[Tensor, Tensor | None]:
        """The first block's input (B, T, C), and the RoPE table's rows (B, T, 2d) at `pos`."""
        x = self.wte(idx)
        if self.wpe is not None:
            x = x + self.wpe(pos)
        rope_table = self.get_rope_table(idx.size(1))
        rope = None if rope_table is None else F.embedding(pos, rope_table)
        return self.drop(x), rope

    def compute_logits(self, x: Tensor) -> Tensor:
        """Logits (B, T, vocab_size) for the last block's output (B, T, C)."""
        x = self.ln_f(x)
        logits = self.lm_head(x)[..., : self.config.vocab_size]
        return logits

    def compute_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """The mean loss for the last block's output. Training may pass the tokens in chunks."""
        logits = self.compute_logits(x)
        targets = targets if targets.is_floating_point() else targets.clamp(min=-1)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(0, 1), ignore_index=-1)

    def forward(
        self,
        idx: Tensor,
        targets: Tensor | None = None,
        cache: KVCache | None = None,
        pos: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Logits (B, T, vocab_size) for tokens idx (B, T) at positions `pos`, by default from 0.

        Given targets, as ids or probabilities, the mean loss instead. Negative ids are ignored.
        """
        if idx.size(1) > self.config.block_size:
            raise ValueError(f"{idx.size(1)} tokens exceed block_size={self.config.block_size}")
        if pos is None:
            pos = torch.arange(idx.size(1), device=idx.device)[None]
        x, rope = self.embed(idx, pos)
        for index, block in enumerate(self.h):
            layer_cache = None if cache is None else cache.layers[index]
            x = block(x, rope, pos, layer_cache)
        if last_only:
            x = x[:, -1:]
        return self.compute_logits(x) if targets is None else self.compute_loss(x, targets)

    @property
    def device(self) -> torch.device:
        return self.wte.weight.device

    @property
    def activation_dtype(self) -> torch.dtype:
        """The widest parameter's dtype. A loaded model may store its matrices in fewer bits."""
        return max(self.parameters(), key=Tensor.element_size).dtype

    def get_layer_cache_shapes(self, batch_size: int, length: int) -> list[tuple[int, ...] | None]:
        entry_shapes = [cast(Block, block).attn.cache_entry_shape for block in self.h]
        return [
            (shape[0], batch_size, shape[1], length, shape[2]) if shape else None
            for shape in entry_shapes
        ]

    def new_cache(self, batch_size: int, length: int) -> KVCache:
        zeros = partial(torch.zeros, dtype=self.activation_dtype, device=self.device)
        shapes = self.get_layer_cache_shapes(batch_size, length)
        return KVCache([LayerCache(zeros(shape)) if shape else None for shape in shapes])

    def cache_shape(self, prompts: list[list[int]], max_new_tokens: int) -> tuple[int, ...]:
        """Validate a request, and return the arguments of `new_cache` for it."""
        V = self.config.vocab_size
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        for prompt in prompts or [[]]:
            if not (isinstance(prompt, list) and prompt and 0 <= min(prompt) <= max(prompt) < V):
                raise ValueError(f"each prompt must be a list of one or more ids below {V}")
        return len(prompts), min(max(map(len, prompts)) + max_new_tokens, self.config.block_size)

    def decode_tokens(self, idx: Tensor, sampler: Sampler, cache: KVCache) -> Iterator[Tensor]:
        """The generate loop: yield the next tokens (B,) after idx (B, T), indefinitely."""
        block_size = self.config.block_size
        idx = idx[:, -block_size:]
        cached_length = 0
        while True:
            T = idx.size(1)
            new_idx = idx[:, cached_length:]  # the whole prompt at first, then one token
            pos = torch.arange(cached_length, T, device=idx.device)[None]
            with torch.no_grad():
                logits = self(new_idx, cache=cache.view(slice(None), T), pos=pos, last_only=True)
            token = sampler(logits[:, -1], torch.rand(len(idx), 1, device=idx.device))
            yield token[:, 0]
            cached_length = T
            if self.config.short_context == T:  # LongRoPE's long factors change every cache entry
                cached_length = 0
            if block_size == T:  # the context is full: prefill its newest half again
                idx = idx[:, block_size - block_size // 2 :]
                cached_length = 0
            idx = torch.cat([idx, token], dim=1)

    def stream(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        sampler: Sampler,
        cache: KVCache,
        finished_rows: Set[int] = frozenset(),
        eos_ids: Sequence[int] = (),
    ) -> Iterator[Tensor]:
        """Each step's tokens (B,), on the CPU. Prompts of unequal lengths decode separately.

        `finished_rows` and `eos_ids` let FastGPT, which `nanogqa.load` returns, skip finished rows.
        """
        batch_size, length = self.cache_shape(prompts, max_new_tokens)[:2]  # FastGPT adds a third
        shapes = [layer and layer.data.shape for layer in cache.view(slice(None), length).layers]
        if shapes != self.get_layer_cache_shapes(batch_size, length):
            raise ValueError(f"these prompts need this model's new_cache({batch_size}, {length})")
        self.eval()
        rows_per_loop = batch_size if len(set(map(len, prompts))) == 1 else 1
        loops = []
        for first_row in range(0, batch_size, rows_per_loop):
            rows = slice(first_row, first_row + rows_per_loop)
            idx = torch.tensor(prompts[rows], device=self.device)
            loops.append(self.decode_tokens(idx, sampler, cache.view(rows, length)))
        return (torch.cat([next(loop) for loop in loops]).cpu() for _ in range(max_new_tokens))

    def generate[Ids: (Tensor, list[list[int]])](
        self,
        idx: Ids,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        eos: int | Sequence[int] | None = None,
    ) -> Ids:
        """Each prompt with its continuation up to an `eos`, as lists or as a tensor, like idx."""
        prompts = idx.tolist() if isinstance(idx, Tensor) else list(idx)
        sampler = Sampler(temperature, top_k or 0, top_p)
        cache = self.new_cache(*self.cache_shape(prompts, max_new_tokens))
        if max(map(len, prompts)) > self.config.block_size:
            logging.getLogger("nanogqa").warning("A prompt is cropped to its last block_size ids.")
        eos_ids = [eos] if isinstance(eos, int) else eos or []
        rows = [list(prompt) for prompt in prompts]
        finished_rows: set[int] = set()
        was_training = self.training
        for tokens in self.stream(prompts, max_new_tokens, sampler, cache, finished_rows, eos_ids):
            for row, token in enumerate(tokens.tolist()):
                if row not in finished_rows:
                    rows[row].append(token)
                    if token in eos_ids:
                        finished_rows.add(row)
            if len(finished_rows) == len(rows):
                break
        self.train(was_training)
        if isinstance(idx, Tensor):  # rows that finished early repeat their last token
            width = max(map(len, rows))
            return idx.new_tensor([row + row[-1:] * (width - len(row)) for row in rows])
        return rows
