"""Token ids from nanogqa, from AutoTokenizer on its export and from llama.cpp on its GGUF.

The reference is AutoTokenizer on the source. Only the source's config.json and tokenizer files are
read: a tiny random model of the same family replaces its weights. llama-tokenize must be on PATH.
The exit status is 1 if nanogqa or the export differs from the reference.
"""

import json
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from nanogqa import configurator
from nanogqa.commands import export
from nanogqa.formats.sources import load_checkpoint
from nanogqa.tokenizer.chat import ChatTemplate
from nanogqa.tokenizer.hf import find_tokenizer_files
from nanogqa.utils.console import log_message
from nanogqa.utils.files import read_json

PLAIN_TEXTS = (
    "Hello there, world. It's 1984, and they'VE sold 1234567 cups!",
    "def f(x):\n\tif x:\n        return {'a': x}  # HTTPServer/camelCase\n\n\n",
    "Zoë's café über Ελλάδα Привет 你好世界 こんにちは 한국어 🙂👍🏽",
    "trailing spaces   \r\nand a\xa0non-breaking space ",
    " a leading space",
    "a decomposed cafe\u0301",
)
USER_MESSAGES = ("Hello there", "What is 12 + 345?\nAnswer in 中文.", " padded with spaces ")
SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
SHAPE |= {"num_key_value_heads": 2, "intermediate_size": 8}


@dataclass
class TokenIdsBenchmark:
    """python -m benchmarks.token_ids --sources=gpt2,HuggingFaceTB/SmolLM2-135M-Instruct"""

    sources: str = ""  # hub ids or directories, separated by commas
    text: str = ""  # a UTF-8 file, as one more plain text


def save_tiny_model(source: str, directory: Path, vocab_size: int) -> None:
    """A random model of the source's family, with the source's tokenizer files."""
    paths = find_tokenizer_files(source)
    model_type = read_json(paths.pop("config.json"))["model_type"]
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=vocab_size, **token_ids, **SHAPE
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    for name, path in paths.items():
        shutil.copyfile(path, directory / name)


def run_llama_tokenize(model_path: Path, text: str, add_bos: bool) -> list[int]:
    command = ["llama-tokenize", "-m", str(model_path), "--ids", "--no-escape", "--stdin"]
    if not add_bos:
        command.append("--no-bos")
    process = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(process.stdout)


def compare_source(source: str, plain_texts: list[str], directory: Path) -> bool:
    """Prints one table row. Returns whether nanogqa and the export equal the reference."""
    reference = transformers.AutoTokenizer.from_pretrained(source)
    model_directory = directory / "model"
    save_tiny_model(source, model_directory, len(reference))
    for export_format in ("hf", "gguf"):
        with redirect_stdout(sys.stderr):
            paths = {"init_from": str(model_directory), "out_dir": str(directory / export_format)}
            export.main(paths | {"format": export_format})
    tokenizer = load_checkpoint(model_directory).tokenizer
    exported = transformers.AutoTokenizer.from_pretrained(directory / "hf")
    gguf_path = directory / "gguf/model.gguf"

    def compare_ids(text: str, expected: list[int], results: dict[str, list[int]]) -> list[bool]:
        for program, ids in results.items():
            if ids != expected:
                log_message(f"{source}: {program} differs on {text[:70]!r}")
        return [ids == expected for ids in results.values()]

    plain_matches = []
    for text in plain_texts:
        results = {
            "nanogqa": tokenizer.encode(text),
            "export": exported.encode(text),
            "llama.cpp": run_llama_tokenize(gguf_path, text, add_bos=True),
        }
        plain_matches.append(compare_ids(text, reference.encode(text), results))
    chat_matches = []
    for text in USER_MESSAGES if reference.chat_template else ():
        messages = [{"role": "user", "content": text}]
        options = {"add_generation_prompt": True, "return_dict": False}
        rendered = reference.apply_chat_template(messages, tokenize=False, **options)
        results = {
            "nanogqa": ChatTemplate(tokenizer).encode_prompt(text),
            "export": exported.apply_chat_template(messages, **options),
            "llama.cpp": run_llama_tokenize(gguf_path, rendered, add_bos=False),
        }
        expected = reference.apply_chat_template(messages, **options)
        chat_matches.append(compare_ids(text, expected, results))

    cells = [
        ", ".join(
            f"{sum(row[column] for row in matches)}/{len(matches)}"
            for matches in (plain_matches, chat_matches)
            if matches
        )
        for column in range(3)
    ]
    print(f"| {Path(source).name} | {' | '.join(cells)} |", flush=True)
    return all(row[0] and row[1] for row in plain_matches + chat_matches)


def main(overrides: configurator.Settings) -> None:
    config = TokenIdsBenchmark(**overrides)
    if not config.sources:
        raise ValueError("--sources must name hub ids or directories, separated by commas")
    plain_texts = list(PLAIN_TEXTS)
    if config.text:
        plain_texts.append(Path(config.text).read_text("utf-8"))
    print("Texts with the same ids as AutoTokenizer on the source: plain, chat")
    print("| Tokenizer | nanogqa | AutoTokenizer on the export | llama.cpp on the GGUF |")
    print("| --- | --- | --- | --- |")
    results = []
    for source in config.sources.split(","):
        with TemporaryDirectory() as directory:
            results.append(compare_source(source, plain_texts, Path(directory)))
    if not all(results):
        sys.exit(1)


if __name__ == "__main__":
    configurator.run_command(main, TokenIdsBenchmark)
