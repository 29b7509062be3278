"""Tiny random Hugging Face models with trained tokenizers, as references."""

import torch
import transformers
from conftest import generate_text
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|end|>"]
VOCAB_SIZE = 70
BLOCK_SIZE = 48


def save_tiny_model(directory, family, chat_template=None):
    """gpt2 has byte-level tokens and no BOS. llama has SentencePiece's spaces, and adds BOS."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    shared = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        config = transformers.GPT2Config(
            n_embd=32, n_layer=2, n_head=4, n_positions=BLOCK_SIZE, **shared
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
        config = transformers.LlamaConfig(
            hidden_size=32,
            intermediate_size=40,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=BLOCK_SIZE,
            **shared,
        )
    trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE, special_tokens=SPECIAL_TOKENS)
    backend.train_from_iterator([generate_text(50)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    model.save_pretrained(directory)
    return model, tokenizer
