"""The shapes of published models, for timing with random weights."""

from nanogqa.model import GPTConfig

SHAPES = {
    "smollm2-135m": GPTConfig(
        49152, 8192, n_layer=30, n_head=9, n_kv_head=3, n_embd=576, n_hidden=1536
    ),
    "smollm2-1.7b": GPTConfig(49152, 8192, n_layer=24, n_head=32, n_embd=2048, n_hidden=8192),
    "llama-3.2-1b": GPTConfig(
        128256, 8192, n_layer=16, n_head=32, n_kv_head=8, n_embd=2048, n_hidden=8192
    ),
    "qwen2.5-1.5b": GPTConfig(
        151936, 8192, n_layer=28, n_head=12, n_kv_head=2, n_embd=1536, n_hidden=8960, qkv_bias=True
    ),
    "llama-3.1-8b": GPTConfig(
        128256,
        8192,
        n_layer=32,
        n_head=32,
        n_kv_head=8,
        n_embd=4096,
        n_hidden=14336,
        tie_embeddings=False,
    ),
}
