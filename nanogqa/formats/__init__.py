"""Model files: nanogqa and nanoGPT checkpoints, Hugging Face models and GGUF."""
