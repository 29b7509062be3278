"""--distill_tokens and --teacher: the settings they imply, the generated text, and whole runs."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    assert_same_weights,
    create_random_model,
    format_flags,
    generate_text,
    load_file,
    run_python,
    run_train,
    to_checkpoint,
    train_with,
)
from test_conversion import (
    compute_kl,
    interrupt_call,
    list_hidden_files,
    load_metrics,
    raise_interrupt,
)
from torch.testing import assert_close

from benchmarks.shapes import SHAPES
from nanogqa import configurator, train
from nanogqa.commands import sweep
from nanogqa.commands.sweep import pretrained
from nanogqa.conversion import generated_corpus
from nanogqa.conversion.budget import get_fit_budget
from nanogqa.conversion.pooling import Pooling
from nanogqa.conversion.source_text import SourceText
from nanogqa.corpus.batches import Split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.formats.checkpoint import save_checkpoint
from nanogqa.formats.sources import build_model, load_checkpoint
from nanogqa.training import distill_settings
from nanogqa.training.init_from import FINE_TUNE_DEFAULTS
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.utils import hardware

CPU = torch.device("cpu")
CONVERSION = {"init_from": "source.pt", "n_kv_head": 1, "pool": "mean", "dtype": "float32"}


@pytest.fixture(autouse=True)
def source(trained, tmp_path, monkeypatch):
    """A trained model with no dataset of its own, as a Hugging Face model is, in source.pt."""
    monkeypatch.setattr(generated_corpus, "get_cache_directory", Path("cache").joinpath)
    checkpoint = replace(load_checkpoint(trained), settings={}, iter=None, val_loss=None)
    save_checkpoint(checkpoint, tmp_path / "source.pt")
    return checkpoint


def compute_unseen_kl(source, run):
    idx = torch.tensor(source.tokenizer.encode(generate_text(100, seed=1))[:1024]).view(-1, 32)
    return compute_kl(build_model(source).eval(), build_model(load_checkpoint(run)).eval(), idx)


def read_generated_tokens(split="train"):
    (path,) = Path("cache/generated").glob(f"*/{split}.bin")
    return torch.from_numpy(np.fromfile(path, np.uint16).astype(np.int64)).view(-1, 33)


# ---- Whole runs


def test_kl_on_unseen_text_falls_with_distill_tokens(source, capsys):
    divergences = []
    for token_count in (0, 2048, 32768):
        train_with(**CONVERSION, distill_tokens=token_count, out_dir=token_count)
        divergences.append(compute_unseen_kl(source, str(token_count)))
    assert divergences[2] < 0.5 * divergences[1] < 0.5 * divergences[0]
    output = capsys.readouterr()
    assert output.out.splitlines()[-1].startswith("after distillation: loss ")
    assert "distillation: 32,768 tokens, " in output.err
    assert "export --format=hf: yes" in output.err
    assert not list_hidden_files("32768")

    pooled, distilled = (load_file(f"{name}/ckpt.pt")["model"] for name in ("0", "32768"))
    assert not [name for name in pooled if torch.equal(pooled[name], distilled[name])]


def test_losses_are_cross_entropies_with_the_teacher_on_whole_sequences(source):
    train_with(**CONVERSION, distill_tokens=0, out_dir="pooled")
    train_with(**CONVERSION, distill_tokens=256, batch_size=4, log_interval=1, out_dir="run")
    teacher = build_model(source).eval()
    student = build_model(load_checkpoint("pooled")).eval()

    def compute_cross_entropy(tokens):
        probabilities = teacher(tokens[:, :-1]).softmax(-1)
        return -(probabilities * student(tokens[:, :-1]).log_softmax(-1)).sum(-1).mean().item()

    validation, first_step, *_ = load_metrics("run")
    expected = compute_cross_entropy(read_generated_tokens("val"))
    assert validation["val_loss"] == pytest.approx(expected, abs=1e-4)
    expected = compute_cross_entropy(read_generated_tokens()[:4])
    assert first_step["loss"] == pytest.approx(expected, abs=1e-4)


def test_distillation_takes_a_dataset_instead_of_generating(source, text):
    train_with(**CONVERSION, distill_tokens=8192, dataset=text, out_dir="run")
    first, *_, last = (line["val_loss"] for line in load_metrics("run") if "val_loss" in line)
    assert last < first
    assert load_file("run/ckpt.pt")["settings"]["distill"] == 1
    assert not Path("cache/generated").exists()


def test_teacher_distills_a_converted_run_as_one_command_does():
    train_with(**CONVERSION, distill_tokens=1024, seed=5, out_dir="expected")
    train_with(**CONVERSION, distill_tokens=0, out_dir="pooled")
    settings = {"teacher": "source.pt", "distill_tokens": 1024, "seed": 5, "dtype": "float32"}
    train_with(init_from="pooled", **settings, out_dir="run")
    assert_same_weights("expected", "run")


def test_directory_loads_the_pooled_model_if_distillation_raised_the_loss():
    train_with(**CONVERSION, distill_tokens=512, learning_rate=1, out_dir="run")
    assert load_file("run/ckpt.pt")["iter"] > 0
    assert load_checkpoint("run").iter == 0


def test_two_ranks_give_the_weights_of_one():
    settings = CONVERSION | {"distill_tokens": 1024, "batch_size": 2}
    train_with(**settings, out_dir="expected")
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"
    run_python(*launcher, "train.py", *format_flags(**settings, shard=True, out_dir="run"))
    assert_same_weights("expected", "run", atol=1e-4)


def test_unsupported_export_format_is_reported_before_the_fit(monkeypatch, capsys):
    save_checkpoint(to_checkpoint(create_random_model(arch="gpt2")), Path("gpt2.pt"))
    monkeypatch.setattr(Pooling, "run", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_with(init_from="gpt2.pt", n_kv_head=2, out_dir="run")
    fit, hf, gguf = capsys.readouterr().err.splitlines()[-3:]
    assert re.fullmatch(r"  fit: [\d,]+ tokens, .* minutes, at least .*", fit)
    assert "format=hf: no: transformers' GPT-2 has no grouped heads" in hf
    assert gguf.endswith("format=gguf: yes")


def test_fineweb_preset_distills_a_source_on_its_dataset(text):
    flags = format_flags(**CONVERSION, dataset=text, distill_tokens=512, out_dir="run")
    train.main(configurator.parse_args(["convert_fineweb", *flags], *train.SETTINGS))
    settings = load_file("run/ckpt.pt")["settings"]
    step_tokens = settings["batch_size"] * settings["gradient_accumulation_steps"] * 32
    assert (settings["block_size"], settings["max_iters"] * step_tokens) == (32, 512)


# ---- Resuming


def test_killed_generation_and_training_resume_with_the_same_command(monkeypatch):
    settings = CONVERSION | {"distill_tokens": 3072, "eval_interval": 4}
    train_with(**settings, out_dir="expected")
    expected_tokens = read_generated_tokens()
    shutil.rmtree("cache")

    shard_sizes = interrupt_call(monkeypatch, SourceText, "build_sequences", 3)
    with pytest.raises(KeyboardInterrupt):
        train_with(**settings, out_dir="run")
    (path,) = Path("cache/generated").glob("*/train.bin")
    with path.open("ab") as file:
        file.write(b"cut")
    step = MuonAdamW.step

    def interrupt_after_a_save(optimizer):
        if load_file("run/ckpt.pt")["iter"] == 4:
            raise KeyboardInterrupt
        step(optimizer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MuonAdamW, "step", interrupt_after_a_save)
        train_with(**settings, out_dir="run")
    train_with(**settings, out_dir="run")
    assert shard_sizes == [8, 32, 32, 32, 32]  # only the interrupted shard was generated twice
    assert_close(read_generated_tokens(), expected_tokens)
    assert_same_weights("expected", "run")
    assert not Path("run.1").exists()


def test_resumed_run_grows_without_its_source_or_its_cached_text():
    settings = CONVERSION | {"batch_size": 4, "gradient_accumulation_steps": 1, "decay_lr": False}
    train_with(**settings, distill_tokens=2048, out_dir="expected")
    train_with(**settings, distill_tokens=512, out_dir="run")
    shutil.rmtree("cache")
    Path("source.pt").unlink()
    train_with(init_from="resume", distill_tokens=2048, out_dir="run")
    assert load_file("run/ckpt.pt")["iter"] == 2048 // (4 * 32)
    assert_same_weights("expected", "run")


def test_auto_leaves_a_resumed_distillation_as_it_is():
    train_with(**CONVERSION, distill_tokens=512, out_dir="run")
    train_with(init_from="resume", distill_tokens="auto", max_iters=10, out_dir="run")
    assert load_file("run/ckpt.pt")["iter"] == 10


def test_fine_tune_does_not_inherit_the_settings_of_a_distillation(text):
    train_with(**CONVERSION, distill_tokens=512, out_dir="distilled")
    train_with(init_from="distilled", dataset=text, out_dir="run")
    assert load_file("run/ckpt.pt")["settings"].items() >= FINE_TUNE_DEFAULTS.items()


def test_sweep_over_distill_tokens_does_not_train_its_zero_arm(text, monkeypatch):
    monkeypatch.setattr(pretrained, "report_results", lambda *args: None)
    settings = {"init_from": "source.pt", "pool": "mean", "dataset": text, "heads": 1}
    flags = format_flags(**settings, vary="distill_tokens", values="0,512", out_dir="sweep")
    sweep.main(configurator.parse_args(flags, *sweep.SETTINGS))
    paths = sorted(Path("sweep").glob("distill_tokens=*/kv1/ckpt.pt"))
    assert [load_file(path)["iter"] for path in paths] == [0, 4]


@pytest.mark.parametrize("token_count", [0, 512])
def test_requeued_job_resumes(token_count, monkeypatch):
    train_with(**CONVERSION, distill_tokens=token_count, out_dir="run")
    shutil.copytree("run", "expected")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train_with(**CONVERSION, distill_tokens=token_count, out_dir="run")
    assert_same_weights("expected", "run")
    assert not Path("run.1").exists()


def test_stream_depends_on_the_teacher_and_the_seed(source):
    other = to_checkpoint(create_random_model())
    keys = [(source, 0, 32), (other, 0, 32), (source, 1, 32), (source, 0, 16)]
    assert len({generated_corpus.compute_stream_id(*key) for key in keys}) == 4


# ---- Refusals


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distill_tokens": 99, "init_from": "scratch"}, "distill_tokens needs a source"),
        ({"distill_tokens": 99, "n_kv_head": 4}, "either --teacher or an --n_kv_head"),
        ({"distill_tokens": 99, "max_iters": 5}, "Give only one"),
        ({"distill_tokens": 99, "distill": 0}, "distill must be above 0"),
        ({"distill_tokens": 99, "batch_size": 0}, "batch_size must be at least 1"),
        ({"teacher": "source.pt"}, "give --dataset or --distill_tokens"),
        ({"distill_tokens": 99, "teacher": "other.pt"}, "another vocabulary"),
    ],
    ids=str,
)
def test_conflicting_settings_are_refused_before_any_output(settings, message):
    save_checkpoint(to_checkpoint(create_random_model()), Path("other.pt"))
    with pytest.raises(ValueError, match=message):
        train_with(**CONVERSION | settings, out_dir="run")
    assert not Path("run").exists()


def test_resuming_another_kind_of_run_with_distill_tokens_is_refused(text):
    run_train(dataset=text)
    with pytest.raises(ValueError, match="--teacher=SOURCE"):
        train_with(init_from="resume", out_dir="run", distill_tokens=4096)


# ---- Sizes


@pytest.fixture
def use_gpu(monkeypatch):
    def set_memory(gigabytes):
        monkeypatch.setattr(hardware, "select_device", lambda name: torch.device("cuda"))
        monkeypatch.setattr(hardware, "get_total_memory", lambda device: gigabytes * 1e9)
        monkeypatch.setattr(hardware, "get_peak_flops", lambda device: 989e12)

    return set_memory


def select_auto_tokens(source, world_size=1, is_fitted=True, **settings):
    large = replace(source, config=SHAPES["smollm2-1.7b"])
    settings = {"block_size": 1024, "dataset": ""} | settings
    return distill_settings.select_distill_tokens(large, settings, is_fitted, world_size)


def test_auto_distills_only_on_a_gpu_that_holds_the_training_state(source, use_gpu):
    assert select_auto_tokens(source) == 0
    use_gpu(80)
    assert 10e6 < select_auto_tokens(source) < 30e6
    assert select_auto_tokens(source, max_iters=0) == 0
    assert select_auto_tokens(source, is_fitted=False) == 0
    use_gpu(24)
    assert select_auto_tokens(source) == 0
    assert select_auto_tokens(source, world_size=8) == 0
    assert select_auto_tokens(source, world_size=8, shard=True) > 0


def test_auto_takes_at_most_one_epoch_and_uptrains_on_a_small_dataset(source, use_gpu, text):
    use_gpu(80)
    assert select_auto_tokens(source, dataset=str(text)) == 0
    Path("large.txt").write_text(text.read_text() * 100)
    expected = int(0.9 * 100 * len(text.read_text()))
    assert select_auto_tokens(source, dataset="large.txt") == expected


@pytest.mark.parametrize("world_size", [1, 3, 8])
@pytest.mark.parametrize("token_count", [1, 10**5, 10**9, 10**12])
def test_steps_cover_distill_tokens_and_divide_among_the_ranks(use_gpu, world_size, token_count):
    use_gpu(80)
    settings = {"distill_tokens": token_count, "block_size": 2048}
    settings |= distill_settings.get_batch_defaults(SHAPES["smollm2-1.7b"], settings, world_size)
    sequence_count = settings["batch_size"] * settings["gradient_accumulation_steps"]
    assert sequence_count % world_size == 0
    assert settings["batch_size"] * 2048 <= 8192
    surplus = distill_settings.count_steps(settings) * sequence_count * 2048 - token_count
    assert 0 <= surplus < sequence_count * 2048


def test_long_run_on_gpus_saves_about_every_20_minutes(source, use_gpu):
    use_gpu(80)
    large = replace(source, config=SHAPES["smollm2-1.7b"])
    settings = {"distill_tokens": 10**9, "block_size": 1024}
    settings |= distill_settings.get_defaults(large, settings, is_fitted=True, world_size=8)
    save_tokens = settings["eval_interval"] * distill_settings.count_step_tokens(settings)
    assert 15 < save_tokens / (8 * 28_000) / 60 < 25


def test_small_dataset_limits_the_budget_of_a_character_model(source, use_gpu, text):
    use_gpu(80)
    split = Split(prepare_corpus(str(text), source.tokenizer.spec), "train", 32)
    arguments = torch.device("cuda"), torch.bfloat16, Path()
    assert Pooling(source, 1, "fit", None, 0, 32, None, *arguments).budget.scale == 8
    assert Pooling(source, 1, "fit", None, 0, 32, split, *arguments).budget.scale == 1


def test_learning_rates_are_in_proportion_to_the_weights(source):
    scaled = replace(source, weights={name: 10 * value for name, value in source.weights.items()})
    rates = distill_settings.get_optimizer_defaults(source, is_fitted=True)
    scaled_rates = distill_settings.get_optimizer_defaults(scaled, is_fitted=True)
    for key in ("learning_rate", "muon_lr"):
        assert scaled_rates[key] == pytest.approx(10 * rates[key])


def test_gpu_budget_has_more_data_and_keeps_only_a_model_that_fits(use_gpu):
    config = SHAPES["smollm2-1.7b"]
    on_cpu, on_gpu = (get_fit_budget(config.n_embd, None, 1024, scale) for scale in (1, 8))
    assert (on_cpu.layer_steps, on_cpu.layerwise_sequence_count) == (90, 32)
    assert (on_gpu.layer_steps, on_gpu.layerwise_sequence_count) == (360, 256)
    use_gpu(80)
    assert on_gpu.fits_on_device(config, 2, torch.device("cuda"))
    use_gpu(8)
    assert not on_cpu.fits_on_device(config, 2, torch.device("cuda"))
