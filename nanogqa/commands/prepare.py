"""The `prepare` command."""

from dataclasses import dataclass

from nanogqa.configurator import Settings
from nanogqa.corpus.prepare import prepare_corpus


@dataclass
class PrepareConfig:
    """Tokenize a corpus ahead of training, and print the directory, which --dataset also takes."""

    dataset: str = "shakespeare"  # a name from data/, or a file or directory
    tokenizer: str = "char"  # char, gpt2, a tokenizer.json, its directory or a hub id
    text_key: str | None = None  # the field or column that holds a record's text, such as data.text


SETTINGS = (PrepareConfig,)


def main(overrides: Settings) -> None:
    config = PrepareConfig(**overrides)
    corpus = prepare_corpus(config.dataset, config.tokenizer, config.text_key, token_count=None)
    print(corpus.directory)
