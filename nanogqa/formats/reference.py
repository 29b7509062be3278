"""A frozen copy of what the stock model.py computes. Do not edit it to follow an edit there.

The Triton kernels and exported models compute this function, so `architecture.py` compares
model.py with it. It takes one sequence, and shares no code with model.py.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from nanogqa.model import GPTConfig
from nanogqa.utils.files import JSONObject


class ReferenceModel:
    def __init__(self, config: GPTConfig, weights: Mapping[str, Tensor]) -> None:
        self.config = config
        self.weights = weights

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def apply_norm(self, name: str, x: Tensor, center: bool) -> Tensor:
        if center:
            x = x - x.mean(-1, keepdim=True)
        x = x * (x.square().mean(-1, keepdim=True) + self.config.norm_eps).rsqrt()
        return x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0)

    def compute_yarn_frequencies(self, periods: Tensor, scaling: JSONObject) -> Tensor:
        def find_pair_index(rotation_count: float) -> float:
            period = scaling["original_max_position_embeddings"] / (math.tau * rotation_count)
            return len(periods) * math.log(period) / math.log(self.config.rope_theta)

        start = find_pair_index(scaling["beta_fast"])
        end = find_pair_index(scaling["beta_slow"])
        start = max(math.floor(start) if scaling["truncate"] else start, 0)
        end = min(math.ceil(end) if scaling["truncate"] else end, self.config.head_dim - 1)
        ramp = (torch.arange(len(periods)) - start) / (end - start or 0.001)
        unscaled_share = 1 - ramp.clamp(0, 1)
        scaled = (scaling["factor"] * periods).reciprocal()
        return (1 - unscaled_share) * scaled + unscaled_share * periods.reciprocal()

    def compute_frequencies(self, pos: Tensor, scaling: JSONObject) -> Tensor:
        """(d/2,), or for LongRoPE (T, d/2)."""
        head_dim = self.config.head_dim
        periods = self.config.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if scaling.get("rope_type") == "yarn":
            return self.compute_yarn_frequencies(periods, scaling)
        if scaling.get("rope_type") == "longrope":
            lengths = (pos + 1).clamp(min=len(pos))
            is_long = lengths > scaling["original_max_position_embeddings"]
            factors = torch.tensor([scaling["short_factor"], scaling["long_factor"]])
            return (factors[is_long.long()] * periods).reciprocal()
        frequencies = 1 / periods
        unscaled_share = torch.zeros_like(frequencies)
        if "low_freq_factor" in scaling:
            rotations = scaling["original_max_position_embeddings"] * frequencies / math.tau
            ramp_width = scaling["high_freq_factor"] - scaling["low_freq_factor"]
            unscaled_share = ((rotations - scaling["low_freq_factor"]) / ramp_width).clamp(0, 1)
        return (frequencies / scaling["factor"]).lerp(frequencies, unscaled_share)

    def apply_rope(self, x: Tensor, pos: Tensor) -> Tensor:
        """x is (heads, T, d)."""
        scaling = self.config.rope_scaling or {"factor": 1.0}
        angle = pos[:, None] * self.compute_frequencies(pos, scaling)
        rotated = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(angle.cos(), angle.sin())
        return torch.cat([rotated.real, rotated.imag], dim=-1) * scaling.get("attention_factor", 1)

    def compute_attention(self, name: str, x: Tensor, pos: Tensor, cache: Tensor | None) -> Tensor:
        """x is (T, C). `cache` (2, g, S, d) holds earlier tokens, and receives these at `pos`."""
        config = self.config
        heads = self.apply_linear(f"{name}.c_attn", x).unflatten(1, (-1, config.head_dim))
        q, k, v = heads.transpose(0, 1).split([config.n_head, config.n_kv_head, config.n_kv_head])
        if config.qk_norm:
            q = self.apply_norm(f"{name}.q_norm", q, center=False)
            k = self.apply_norm(f"{name}.k_norm", k, center=False)
        if config.arch == "llama":
            q = self.apply_rope(q, pos)
            k = self.apply_rope(k, pos)
        key_pos = pos
        if cache is not None:
            cache[:, :, pos] = torch.stack([k, v])
            k, v = cache
            key_pos = torch.arange(cache.size(2))
        grouped_q = q.unflatten(0, (config.n_kv_head, -1)) * config.head_dim**-0.5
        scores = torch.einsum("gmtd,gsd->gmts", grouped_q, k)
        probs = scores.masked_fill_(key_pos > pos[:, None], -math.inf).softmax(-1)
        y = torch.einsum("gmts,gsd->tgmd", probs, v)
        return self.apply_linear(f"{name}.c_proj", y.flatten(1))

    def compute_mlp(self, name: str, x: Tensor) -> Tensor:
        x = self.apply_linear(f"{name}.c_fc", x)
        if self.config.arch == "llama":
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        else:
            x = F.gelu(x, approximate=self.config.gelu)
        return self.apply_linear(f"{name}.c_proj", x)

    def compute_logits(self, idx: Tensor, pos: Tensor, cache: Tensor | None) -> Tensor:
        """Logits (T, vocab_size) for the tokens idx (T,). All layers use the one `cache`."""
        is_gpt2 = self.config.arch == "gpt2"
        x = self.weights["wte.weight"][idx]
        if is_gpt2:
            x = x + self.weights["wpe.weight"][pos]
        for index in range(self.config.n_layer):
            normalized = self.apply_norm(f"h.{index}.ln_1", x, center=is_gpt2)
            x = x + self.compute_attention(f"h.{index}.attn", normalized, pos, cache)
            normalized = self.apply_norm(f"h.{index}.ln_2", x, center=is_gpt2)
            x = x + self.compute_mlp(f"h.{index}.mlp", normalized)
        head = self.weights["wte.weight" if self.config.tie_embeddings else "lm_head.weight"]
        return F.linear(self.apply_norm("ln_f", x, center=is_gpt2), head[: self.config.vocab_size])


def get_weight_shapes(config: GPTConfig) -> dict[str, tuple[int, ...]]:
    """The stock model's state dict, as names and shapes."""
    width = config.n_embd
    head_dim = config.head_dim
    table_shape = 64 * math.ceil(config.vocab_size / 64), width
    shapes: dict[str, tuple[int, ...]] = {"wte": table_shape, "lm_head": table_shape}
    biased = ["ln_f"] if config.bias else []
    shapes["ln_f"] = (width,)
    if config.arch == "gpt2":
        shapes["wpe"] = config.block_size, width
    for index in range(config.n_layer):
        layer: dict[str, tuple[int, ...]] = {
            "ln_1": (width,),
            "attn.c_attn": ((config.n_head + 2 * config.n_kv_head) * head_dim, width),
            "attn.c_proj": (width, config.n_head * head_dim),
            "ln_2": (width,),
            "mlp.c_fc": (config.n_hidden * (2 if config.arch == "llama" else 1), width),
            "mlp.c_proj": (width, config.n_hidden),
        }
        for name in layer:
            if config.bias or (config.qkv_bias and name == "attn.c_attn"):
                biased.append(f"h.{index}.{name}")
        if config.qk_norm:
            layer |= {"attn.q_norm": (head_dim,), "attn.k_norm": (head_dim,)}
        shapes |= {f"h.{index}.{name}": shape for name, shape in layer.items()}
    weight_shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weight_shapes | {f"{name}.bias": shapes[name][:1] for name in biased}
