"""Parameter counts, FLOPs and KV cache bytes. A function of a GPTConfig assumes the stock model."""

from dataclasses import replace

from torch import nn

from nanogqa.model import GPTConfig


def count_matrix_parameters(module: nn.Module) -> int:
    """As `count_parameters`, but from a built module, which may be edited."""
    return sum(parameter.numel() for parameter in module.parameters() if parameter.dim() > 1)


def count_attention_parameters(config: GPTConfig) -> int:
    """Of one layer, without biases."""
    return 2 * config.n_embd * config.head_dim * (config.n_head + config.n_kv_head)


def count_parameters(config: GPTConfig) -> int:
    """The elements of all matrices. Biases and norm weights, about 0.1%, are omitted."""
    mlp_parameters = config.n_embd * config.n_hidden * (3 if config.arch == "llama" else 2)
    embedding_rows = config.padded_vocab_size * (1 if config.tie_embeddings else 2)
    if config.arch == "gpt2":
        embedding_rows += config.block_size
    block_parameters = count_attention_parameters(config) + mlp_parameters
    return config.n_layer * block_parameters + config.n_embd * embedding_rows


def count_training_flops(config: GPTConfig, context: int) -> int:
    """Per token, forward and backward, counted as in the PaLM paper's appendix B."""
    matmul_parameters = count_parameters(replace(config, tie_embeddings=True))
    return 6 * matmul_parameters + 12 * config.n_layer * config.n_head * config.head_dim * context


def count_distillation_flops(config: GPTConfig, context: int) -> int:
    """Per token: training the student, and a teacher's forward pass of about the same size."""
    return count_training_flops(config, context) * 4 // 3


def count_block_activations(config: GPTConfig) -> int:
    """The elements that one block saves per token for the backward pass."""
    return 8 * config.n_embd + 2 * config.n_hidden


def count_mha_cache_vectors(config: GPTConfig) -> int:
    """The keys and values that a token takes with n_head K/V heads, whatever model.py allocates."""
    return 2 * config.n_layer * config.n_head


def count_cache_bytes(config: GPTConfig, tokens: int, itemsize: int) -> int:
    """The stock model's KV cache for `tokens` tokens, counted over all sequences."""
    return 2 * config.n_layer * config.n_kv_head * config.head_dim * tokens * itemsize
