"""Model shapes for `kv`: those of published models, and those in Hugging Face config.json files."""

import re

from nanogqa.configurator import Settings
from nanogqa.utils import hub
from nanogqa.utils.console import log_message
from nanogqa.utils.files import read_json

COLUMNS = ("n_layer", "n_head", "n_kv_head", "head_dim", "n_embd", "n_hidden", "vocab_size")
# From papers' tables and from the configurations of litgpt and gpt-fast. n_hidden and vocab_size
# only scale the parameter count when a flag overrides the shape.
PUBLISHED = {
    "llama-1-7b": (32, 32, 32, 128, 4096, 11008, 32000),
    "llama-2-7b": (32, 32, 32, 128, 4096, 11008, 32000),
    "llama-2-70b": (80, 64, 8, 128, 8192, 28672, 32000),
    "codellama-34b": (48, 64, 8, 128, 8192, 22016, 32000),
    "llama-3-8b": (32, 32, 8, 128, 4096, 14336, 128256),
    "llama-3-70b": (80, 64, 8, 128, 8192, 28672, 128256),
    "llama-3.2-1b": (16, 32, 8, 64, 2048, 8192, 128256),
    "mistral-7b": (32, 32, 8, 128, 4096, 14336, 32000),
    "qwen2-7b": (28, 28, 4, 128, 3584, 18944, 152064),
    "qwen2-72b": (80, 64, 8, 128, 8192, 29568, 152064),
    "gemma-2-9b": (42, 16, 8, 256, 3584, 14336, 256000),
    "gemma-2-27b": (46, 32, 16, 128, 4608, 36864, 256000),
    "falcon-7b": (32, 71, 1, 64, 4544, 18176, 65024),
    "falcon-180b": (80, 232, 8, 64, 14848, 59392, 65024),
    "palm-540b": (118, 48, 1, 256, 18432, 73728, 256000),
    "starcoder-15b": (40, 48, 1, 128, 6144, 24576, 49152),
}
UNGATED_MLP_TYPES = ("gpt2", "gpt_bigcode", "starcoder2", "falcon", "gpt_neox", "phi")
UNTIED_TYPES = ("llama", "mistral", "qwen2")  # tie_word_embeddings defaults to False


def get_published_shape(name: str) -> Settings:
    return dict(zip(COLUMNS, PUBLISHED[name], strict=True))


def parse_parameter_count(name: str) -> float:
    """The count in a published model's name: 70e9 for llama-3-70b."""
    return 1e9 * int(re.findall(r"(\d+)b$", name)[0])


def read_hub_shape(source: str) -> Settings:
    """Arguments of GPTConfig from the config.json of any decoder, even an unsupported one."""
    hf_config = read_json(hub.require_file(source, "config.json"))
    hf_config = hf_config.get("text_config") or hf_config

    def get_first(*keys: str) -> int:
        return next((hf_config[key] for key in keys if hf_config.get(key)), 0)

    model_type = hf_config.get("model_type", "")
    n_layer = get_first("num_hidden_layers", "n_layer")
    n_head = get_first("num_attention_heads", "n_head")
    n_embd = get_first("hidden_size", "n_embd")
    if not (n_layer and n_head and n_embd) or get_first("kv_lora_rank", "is_encoder_decoder"):
        raise ValueError(f"{source} is not a decoder with a standard KV cache")
    if get_first("sliding_window") and hf_config.get("use_sliding_window", True):
        log_message("This model has a sliding window, which can make its real KV cache smaller.")
    n_kv_head = get_first("num_key_value_heads", "num_kv_heads", "n_head_kv")
    # Falcon and StarCoder have a flag, which Falcon's new_decoder_architecture ignores.
    is_multi_query = hf_config.get("multi_query", model_type in ("falcon", "gpt_bigcode"))
    if is_multi_query and not hf_config.get("new_decoder_architecture"):
        n_kv_head = 1
    expert_count = get_first("num_local_experts", "num_experts") or 1
    return {
        "n_layer": n_layer,
        "n_head": n_head,
        "n_kv_head": n_kv_head,
        "n_embd": n_embd,
        "head_dim": get_first("head_dim"),
        "n_hidden": expert_count * get_first("intermediate_size", "n_inner", "ffn_hidden_size"),
        "vocab_size": get_first("vocab_size") or 1,
        "arch": "gpt2" if model_type in UNGATED_MLP_TYPES else "llama",
        "tie_embeddings": hf_config.get("tie_word_embeddings", model_type not in UNTIED_TYPES),
    }
