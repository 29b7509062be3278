import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nanogqa import configurator, load, sample, train
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.model import GPT, GPTConfig
from nanogqa.tokenizer import Tokenizer, create_char_spec

# Triton reads its variable on import, and CUDA on first use. Only `make test-gpu` sees a GPU.
if not os.environ.get("NANOGQA_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"

ROOT = Path(__file__).parent.parent
TINY = {"n_layer": 2, "n_head": 4, "n_embd": 32, "block_size": 16, "batch_size": 4}
TINY |= {"max_iters": 6, "eval_iters": 2, "device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="session", autouse=True)
def configure_environment(tmp_path_factory):
    """One thread a process, since the tests run in parallel, and a private cache directory."""
    os.environ["NANOGQA_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    torch.set_num_threads(1)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def generate_text(lines, seed=0):
    """Text with enough structure for a tiny model to learn."""
    rng = random.Random(seed)
    names = ["Ann", "Bob", "Cleo", "Dan"]
    verbs = ["sees", "likes", "fears", "calls"]
    pairs = (rng.sample(names, 2) for _ in range(lines))
    return "".join(f"{a} {rng.choice(verbs)} {b}, and {b} knows {a}.\n" for a, b in pairs)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "input.txt"
    path.write_text(generate_text(600))
    return path


@pytest.fixture(scope="session")
def trained(text, tmp_path_factory):
    """The directory of an MHA run whose loss has fallen."""
    directory = tmp_path_factory.mktemp("trained") / "run"
    run_train(dataset=text, out_dir=directory, max_iters=160, block_size=32, batch_size=8)
    return directory


def format_flags(**settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def train_with(**settings):
    train.main(configurator.parse_args(format_flags(**settings), *train.SETTINGS))


def run_train(**settings):
    train_with(**TINY | {"out_dir": "run"} | settings)


def run_sample(*args, show=False, **settings):
    overrides = configurator.parse_args(
        [*args, *format_flags(**{"device": "cpu"} | settings)], *sample.SETTINGS
    )
    cfg = configurator.build_config(sample.SampleConfig, overrides)
    return vars(sample.generate_samples(cfg, *sample.load_model(cfg, overrides), print_text=show))


def run_python(*args, check=True, **env):
    """Run Python in a new process. Root scripts are found by name."""
    args = [str(ROOT / arg) if arg in ("train.py", "sample.py") else str(arg) for arg in args]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | env
    result = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=env, timeout=900
    )
    assert not check or result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr
    return result


def load_file(path):
    return torch.load(path, weights_only=True)


def assert_same_weights(a, b, atol=0.0):
    a, b = (load_file(f"{directory}/ckpt.pt")["model"] for directory in (a, b))
    torch.testing.assert_close(a, b, rtol=0, atol=atol)


def create_random_model(**settings):
    """Every weight random: a new model's blocks are the identity, which would test nothing."""
    shape = {"vocab_size": 50, "block_size": 80, "n_layer": 2, "n_head": 6, "n_embd": 48}
    model = GPT(GPTConfig(**shape | {"bias": settings.get("arch") == "gpt2"} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def to_checkpoint(model, tokenizer=None):
    chars = map(chr, range(48, 48 + model.config.vocab_size))
    return Checkpoint(
        model.config, model.state_dict(), tokenizer or Tokenizer(create_char_spec(chars))
    )


def load_copy(model, **options):
    """A copy of the model, as `load` would return it."""
    return load(to_checkpoint(model), "cpu", **options)[0]


def create_random_shape(seed):
    rng = random.Random(seed)
    n_head = rng.choice([1, 2, 4, 6, 9, 12])
    return {
        "arch": ("llama", "gpt2")[seed % 2],
        "n_head": n_head,
        "n_kv_head": rng.choice([g for g in range(1, n_head + 1) if n_head % g == 0]),
        "head_dim": rng.choice([2, 8, 20, 64, 80]),
        "n_embd": rng.choice([24, 37, 64]),
        "n_hidden": rng.choice([30, 96]),
        "vocab_size": rng.choice([11, 64, 131]),
        "tie_embeddings": rng.random() < 0.5,
        "gelu": rng.choice(["none", "tanh"]),
        "qkv_bias": seed % 3 == 0,
        "qk_norm": seed % 5 in (2, 3),
    }


@torch.no_grad()
def decode_without_cache(model, prompt, n):
    """The slow reference. When the window is full, its newest half stays."""
    tokens = list(prompt)
    limit = model.config.block_size
    window = tokens[-limit:]
    for _ in range(n):
        tokens.append(int(model(torch.tensor([window]))[0, -1].argmax()))
        window = [*(window[limit - limit // 2 :] if len(window) == limit else window), tokens[-1]]
    return tokens
