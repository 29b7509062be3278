"""nanogqa COMMAND [--key=value ...]; each command has its own --help."""

import sys
from importlib import import_module

from nanogqa import configurator
from nanogqa.utils import startup  # noqa: F401

COMMANDS = {  # name -> (module, description). Each module defines main() and SETTINGS
    "train": ("train", "train, resume, fine-tune or convert a model"),
    "sample": ("sample", "generate text and measure tokens/sec"),
    "prepare": ("commands.prepare", "tokenize a corpus ahead of training"),
    "export": ("commands.export", "write a model for transformers or llama.cpp"),
    "compare": ("commands.compare", "measure a model's quality against its source"),
    "kv": ("commands.kv", "calculate the KV cache size for each n_kv_head"),
    "sweep": ("commands.sweep", "measure loss and decode speed for each n_kv_head"),
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("--help", "-h"):
        print(__doc__)
        for command_name, (_, description) in COMMANDS.items():
            print(f"  {command_name:<8} {description}")
        return
    if name not in COMMANDS:
        sys.exit(f"error: no command {name}. Choose from {', '.join(COMMANDS)}.")
    module_name, _ = COMMANDS[name]
    command = import_module(f"nanogqa.{module_name}")
    configurator.run_command(command.main, *command.SETTINGS)


if __name__ == "__main__":
    main()
