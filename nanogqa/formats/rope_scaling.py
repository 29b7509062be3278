"""The RoPE parameters of a config.json <-> GPTConfig.rope_scaling, with defaults resolved."""

import math

from nanogqa.model import ROPE_SCALING_KEYS, GPTConfig
from nanogqa.utils.files import JSONObject

ORIGINAL_CONTEXT = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT),
    **ROPE_SCALING_KEYS,
}
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
FACTOR_LISTS = ("short_factor", "long_factor")


def get_rope_type(config: GPTConfig) -> str:
    """transformers' name for the config's RoPE scaling."""
    scaling = config.rope_scaling
    if not scaling or config.arch == "gpt2":
        return "default"
    return scaling.get("rope_type", "llama3" if "low_freq_factor" in scaling else "linear")


def get_hf_rope_parameters(hf_config: JSONObject) -> JSONObject:
    """The RoPE parameters that transformers uses, with a rope_type."""
    rope = dict(hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    if hf_config.get("model_type") == "phi3":
        rope[ORIGINAL_CONTEXT] = 4096  # Phi3Config's default, which overrides the nested key
        if rope["rope_type"] in ("su", "yarn"):  # Phi-3's earlier names
            rope["rope_type"] = "longrope"
    if ORIGINAL_CONTEXT in hf_config:
        rope[ORIGINAL_CONTEXT] = hf_config[ORIGINAL_CONTEXT]
    return rope


def compute_yarn_scale(factor: float, mscale: float = 1) -> float:
    """YaRN's default attention_factor (arXiv 2309.00071), with DeepSeek's weight `mscale`."""
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


def compute_attention_factor(rope: JSONObject) -> float:
    """The default scale of queries and keys, for YaRN or LongRoPE."""
    factor = rope["factor"]
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(factor, rope[ORIGINAL_CONTEXT])) if factor > 1 else 1.0
    if "mscale" in rope and "mscale_all_dim" in rope:
        scale = compute_yarn_scale(factor, rope["mscale"])
        return scale / compute_yarn_scale(factor, rope["mscale_all_dim"])
    return compute_yarn_scale(factor)


def require_valid_value(source: str, key: str, value: object) -> None:
    if key == ORIGINAL_CONTEXT and not (isinstance(value, int | float) and value > 1):
        raise ValueError(f"{source} has {key}={value!r}, which is not a number above 1")
    numbers = value if key in FACTOR_LISTS else [value]
    if not (
        isinstance(numbers, list)
        and all(isinstance(x, int | float) and 0 < x < math.inf for x in numbers)
    ):
        expected = "a list of positive numbers" if key in FACTOR_LISTS else "a positive number"
        raise ValueError(f"{source} has {key}={value!r}, which is not {expected}")


def read_rope_scaling(source: str, hf_config: JSONObject, block_size: int) -> JSONObject | None:
    """`block_size` is the config's max_position_embeddings."""
    given = get_hf_rope_parameters(hf_config)
    rope_type = given["rope_type"]
    if rope_type == "default":
        return None
    rope: JSONObject = {"rope_type": rope_type, ORIGINAL_CONTEXT: block_size, **YARN_DEFAULTS}
    rope["truncate"] = bool(given.get("truncate", True))
    for key in (*ROPE_KEYS[rope_type], "factor", "mscale", "mscale_all_dim"):
        # transformers also takes 0 for an omitted beta or mscale.
        omitted_values = (None, 0) if key.startswith(("beta", "mscale")) else (None,)
        if key != "truncate" and given.get(key) not in omitted_values:
            require_valid_value(source, key, given[key])
            rope[key] = given[key]
    if rope_type == "longrope" or (rope_type == "yarn" and "factor" in given):  # it may be null
        rope[ORIGINAL_CONTEXT] = int(rope[ORIGINAL_CONTEXT])
        rope.setdefault("factor", block_size / rope[ORIGINAL_CONTEXT])
        rope.setdefault("attention_factor", compute_attention_factor(rope))
    missing_keys = [key for key in ROPE_KEYS[rope_type] if key not in rope]
    if missing_keys:
        raise ValueError(f"{source} has rope_type={rope_type} without its {missing_keys[-1]}")
    scaling = {key: rope[key] for key in ROPE_KEYS[rope_type]}
    return {"rope_type": rope_type} | scaling if rope_type in ROPE_SCALING_KEYS else scaling


def get_context_length(config: GPTConfig) -> int:
    """Qwen's instructions for YaRN leave max_position_embeddings at the unscaled length."""
    scaling = config.rope_scaling
    if not scaling or get_rope_type(config) != "yarn":
        return config.block_size
    return max(config.block_size, round(scaling["factor"] * scaling[ORIGINAL_CONTEXT]))


def to_hf_rope_scaling(config: GPTConfig) -> JSONObject:
    rope = {"rope_type": get_rope_type(config)} | (config.rope_scaling or {})
    # LongRoPE's has no effect beside an attention_factor, but transformers warns without it.
    return {"factor": config.block_size / config.short_context} | rope
