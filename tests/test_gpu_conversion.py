"""Conversion on a GPU: the fit's linear algebra, and distillation on generated text."""

import pytest
import torch
from conftest import create_random_model, load_file, to_checkpoint, train_with
from test_conversion import compute_kl, repeat_kv_heads

from nanogqa.conversion.budget import FitBudget
from nanogqa.conversion.pooling import Pooling
from nanogqa.formats.sources import build_model

pytestmark = pytest.mark.gpu


def fit_model(model, n_kv_head, device, directory, dtype=torch.bfloat16):
    source = to_checkpoint(model)
    fit = Pooling(source, n_kv_head, "fit", 12, 0, 80, None, torch.device(device), dtype, directory)
    return build_model(fit.run()).eval()


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_fit_is_lossless_for_repeated_heads(arch, tmp_path):
    model = create_random_model(arch=arch, n_kv_head=2)
    idx = torch.randint(50, (2, 30))
    converted = fit_model(repeat_kv_heads(model, 6), 2, "cuda", tmp_path, torch.float32)
    assert compute_kl(model, converted, idx) < 1e-4


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
@pytest.mark.parametrize("fits_on_device", [True, False])
def test_fit_is_no_worse_than_on_a_cpu(arch, fits_on_device, tmp_path, monkeypatch):
    model = create_random_model(arch=arch)
    idx = torch.randint(50, (8, 80))
    cpu_kl = compute_kl(model, fit_model(model, 2, "cpu", tmp_path), idx)
    monkeypatch.setattr(FitBudget, "fits_on_device", lambda *args: fits_on_device)
    assert compute_kl(model, fit_model(model, 2, "cuda", tmp_path), idx) < 1.05 * cpu_kl


def test_distillation_on_generated_text_lowers_the_loss_and_resumes(trained, tmp_path):
    saved = load_file(trained / "best.pt")
    saved["settings"]["dataset"] = ""
    torch.save(saved, "source.pt")
    settings = {"init_from": "source.pt", "n_kv_head": 1, "pool": "mean", "device": "cuda"}
    train_with(**settings, distill_tokens=8192, out_dir="run")
    first_loss = load_file("run/ckpt.pt")["val_loss"]
    train_with(init_from="resume", distill_tokens=65536, out_dir="run")
    assert load_file("run/ckpt.pt")["val_loss"] < first_loss
