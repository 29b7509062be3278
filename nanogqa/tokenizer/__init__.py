"""Tokenizers. Each is rebuilt from its `spec`, a JSON object that checkpoints store.

Where the vocabulary has an end-of-text token, the string `<|endoftext|>` is encoded as that
token. A character vocabulary encodes it as 13 characters.
"""

import json
import pickle
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import tiktoken
from numpy.typing import NDArray

from nanogqa.utils import hub
from nanogqa.utils.files import JSONObject
from nanogqa.utils.optional import require_package

if TYPE_CHECKING:
    import tokenizers

Spec = JSONObject
END_OF_TEXT = "<|endoftext|>"
GPT2_VOCAB_SIZE = 50257
GPT2_SPLIT_PATTERN = (
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
)


def create_char_spec(chars: Iterable[str], eos: bool = False) -> Spec:
    return {"kind": "char", "chars": "".join(chars), "eos": eos}


def create_gpt2_spec(source: str = "gpt2") -> Spec:
    """From the model hub, because many networks block tiktoken's own download."""
    vocab = hub.require_file(source, "vocab.json").read_text("utf-8")
    merges = hub.require_file(source, "merges.txt").read_text("utf-8")
    return {"kind": "gpt2", "vocab": vocab, "merges": merges}


class RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def load_nanogpt_spec(path: Path) -> Spec:
    """From the meta.pkl of a character model."""
    try:
        with path.open("rb") as file:
            itos = RestrictedUnpickler(file).load()["itos"]
        spec = create_char_spec(itos[i] for i in range(len(itos)))
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a plain nanoGPT vocabulary: {error}") from error
    if len(spec["chars"]) != len(itos):
        raise ValueError(f"{path} is not a vocabulary of single characters")
    return spec


def parse_tokenizer_json(
    text: str, source: object = "the checkpoint's tokenizer"
) -> "tokenizers.Tokenizer":
    library = require_package("tokenizers", "This model's tokenizer", "'tokenizers<1'")
    if not library.__version__.startswith("0."):
        raise ValueError(f"tokenizers {library.__version__} is too new: pip install 'tokenizers<1'")
    try:
        tokenizer = library.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"{source} is not a valid tokenizer.json: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    """`char`, `gpt2` (through tiktoken) or `hf` (a tokenizer.json, through tokenizers)."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.kind: str = spec["kind"]
        self.bos: int | None = spec.get("bos")  # prepended to each prompt and each document
        self.eos_ids: list[int]  # each stops generation; the first also separates documents
        if self.kind == "char":
            self.eos_ids = [len(spec["chars"])] if spec["eos"] else []
            self.vocab_size = len(spec["chars"]) + len(self.eos_ids)
        elif self.kind == "gpt2":
            self.eos_ids = spec.get("eos_ids", [GPT2_VOCAB_SIZE - 1])
            self.vocab_size = GPT2_VOCAB_SIZE
        else:
            self.eos_ids = spec["eos_ids"]
            self.vocab_size = spec["vocab_size"]

    def __reduce__(self) -> tuple[type, tuple[Spec]]:
        return Tokenizer, (self.spec,)  # for other processes, which build their own backend

    @property
    def eos(self) -> int | None:
        return self.eos_ids[0] if self.eos_ids else None

    @cached_property
    def settings(self) -> JSONObject:
        """The contents of tokenizer_config.json, such as `chat_template` and `eos_token`."""
        return json.loads(self.spec.get("settings", "{}"))

    @property
    def added_ids(self) -> list[int]:
        """The ids of added tokens, such as chat turn markers, which are never split."""
        if self.kind == "hf":
            return list(self.hf_backend.get_added_tokens_decoder())
        return self.eos_ids[:1]

    @property
    def splits_special_tokens(self) -> bool:
        """Whether the spelling of a special token is encoded as ordinary text."""
        return self.spec.get("split_special_tokens", self.kind == "char")

    def get_vocabulary(self) -> dict[str, int]:
        """Token -> id, with each token spelled as in a tokenizer.json."""
        if self.kind == "hf":
            return self.hf_backend.get_vocab()
        if self.kind == "gpt2":
            return json.loads(self.spec["vocab"])
        tokens = [*self.spec["chars"], *[END_OF_TEXT] * len(self.eos_ids)]
        return {token: token_id for token_id, token in enumerate(tokens)}

    def has_same_ids(self, other: "Tokenizer") -> bool:
        """Whether the vocabularies are equal. Chat templates and stop tokens may differ."""
        return self.get_vocabulary() == other.get_vocabulary()

    @cached_property
    def char_table(self) -> NDArray[np.int32]:
        """Code point -> id, or -1 for a character outside the vocabulary."""
        table = np.full(0x110000, -1, np.int32)
        table[[ord(char) for char in self.spec["chars"]]] = range(len(self.spec["chars"]))
        return table

    @cached_property
    def hf_backend(self) -> "tokenizers.Tokenizer":
        backend = parse_tokenizer_json(self.spec["json"])
        backend.encode_special_tokens = self.splits_special_tokens
        return backend

    @cached_property
    def tiktoken_backend(self) -> tiktoken.Encoding:
        # vocab.json represents each unprintable byte as a character from U+0100 up.
        unprintable = [
            byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")
        ]
        char_to_byte = {256 + index: byte for index, byte in enumerate(unprintable)}
        vocab = json.loads(self.spec["vocab"])
        special_tokens = {END_OF_TEXT: vocab.pop(END_OF_TEXT)}
        ranks = {token.translate(char_to_byte).encode("latin-1"): i for token, i in vocab.items()}
        return tiktoken.Encoding(
            "gpt2", pat_str=GPT2_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=special_tokens
        )

    def to_array(self, text: str) -> NDArray[np.integer]:
        """The ids of `text`, without BOS. Each backend releases the GIL."""
        if self.kind == "gpt2":
            return np.asarray(self.tiktoken_backend.encode_to_numpy(text, allowed_special="all"))
        if self.kind == "hf":
            (encoding,) = self.hf_backend.encode_batch_fast([text], add_special_tokens=False)
            return np.array(encoding.ids, np.uint32)
        ids = self.char_table[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
        if (ids < 0).any():
            char = text[ids.argmin()]
            raise ValueError(f"the model's vocabulary lacks {char!r} (U+{ord(char):04X})")
        return ids

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, starting with one BOS if the tokenizer has it."""
        ids: list[int] = self.to_array(text).tolist()
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]

    def decode(self, ids: Iterable[int]) -> str:
        valid_ids = [int(i) for i in ids if i < self.vocab_size]  # an embedding may be padded
        if self.kind == "gpt2":
            return self.tiktoken_backend.decode(valid_ids)
        if self.kind == "hf":
            return self.hf_backend.decode(valid_ids, skip_special_tokens=False)
        chars = self.spec["chars"]
        return "".join(chars[i] if i < len(chars) else END_OF_TEXT for i in valid_ids)
