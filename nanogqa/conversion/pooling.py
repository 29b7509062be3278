"""Converts a checkpoint to fewer K/V heads, by any of the methods of --pool."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from tqdm import tqdm

from nanogqa.conversion.budget import get_device_scale, get_fit_budget
from nanogqa.conversion.calibration import (
    CalibrationData,
    build_calibration_data,
    select_single_token_sequences,
)
from nanogqa.conversion.compatibility import (
    find_attention_layers_to_pool,
    get_fit_unsupported_reason,
    get_layer_config,
)
from nanogqa.conversion.distillation import AttentionDistiller, compute_final_hidden_states
from nanogqa.conversion.fisher import FisherStatistics, compute_fisher_statistics
from nanogqa.conversion.fit import HiddenStates, LayerFit
from nanogqa.conversion.layerwise import LayerwiseRunner, get_blocks
from nanogqa.conversion.merge import merge_kv_heads
from nanogqa.conversion.resume_state import ResumeState
from nanogqa.corpus.batches import Split
from nanogqa.formats.architecture import Probe
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import build_model, build_uninitialized_model, compute_weights_digest
from nanogqa.model import GPT
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.sizes import count_parameters

Pool = Literal["fit", "mean", "first", "random"]
StateDict = dict[str, Tensor]
GPU_SAVE_INTERVAL = 300  # seconds. A GPU fits a layer in less time than its inputs take to write


@dataclass
class Pooling:
    """One conversion. The constructor raises ValueError if `method` does not support model.py."""

    source: Checkpoint
    n_kv_head: int
    method: Pool
    steps: int | None  # Adam steps for each layer; None: by the width and the device
    seed: int
    length: int  # of the calibration sequences
    dataset: Split | None
    device: torch.device
    dtype: torch.dtype  # of the fit's matrix products
    run_directory: Path  # for the resume state

    def __post_init__(self) -> None:
        self.config = replace(self.source.config, n_kv_head=self.n_kv_head)
        self.attention_names = find_attention_layers_to_pool(
            build_uninitialized_model(GPT, self.source.config), self.build_uninitialized_target()
        )
        try:
            self.probe = Probe(self.config)
        except RuntimeError as error:  # an edit may assume that n_kv_head equals n_head
            raise ValueError(
                f"model.py's forward pass fails with n_kv_head={self.n_kv_head}: {error}"
            ) from error
        reason = get_fit_unsupported_reason(self.probe) if self.method == "fit" else None
        if reason:
            raise ValueError(
                f"pool=fit does not support this model.py, because {reason}. Use --pool=mean."
            )
        scale = get_device_scale(self.device)
        if self.dataset and self.source.tokenizer.kind == "char":  # the dataset is its only text
            cpu_budget = get_fit_budget(self.config.n_embd, self.steps, self.length, scale=1)
            scale = max(1, min(scale, self.dataset.n_tokens // cpu_budget.token_count))
        self.budget = get_fit_budget(self.config.n_embd, self.steps, self.length, scale)
        if self.dtype != torch.bfloat16:
            self.dtype = torch.float32  # gradients underflow in float16
        self.source_digest = compute_weights_digest(self.source)

    def build_uninitialized_target(self) -> GPT:
        return build_uninitialized_model(GPT, self.config).eval()

    @torch.no_grad()
    @hardware.avoid_cudnn_attention()
    def run(self) -> Checkpoint:
        """The result keeps the source's dtype and block_size."""
        random.seed(self.seed)
        torch.manual_seed(self.seed)
        return Checkpoint(
            self.config,
            self.fit_model() if self.method == "fit" else self.merge_heads(),
            self.source.tokenizer,
            iter=0,
            origin=self.source.origin,
            signature=self.probe.signature,
            edits=self.source.edits,
        )

    def merge_heads(self) -> StateDict:
        model = build_model(self.source, dtype=None)
        target = self.build_uninitialized_target()
        weights = model.state_dict()
        for name in self.attention_names:
            attn = model.get_submodule(name)
            n_kv_head = get_layer_config(target.get_submodule(name)).n_kv_head
            attention_weights = attn.state_dict(prefix=f"{name}.")
            weights |= merge_kv_heads(
                attention_weights, get_layer_config(attn), n_kv_head, self.method
            )
        return weights

    def fit_model(self) -> StateDict:
        """Each stage saves its result, and is skipped if the resume state has it."""
        budget = self.budget
        remedy = "Use a machine with more memory."
        hardware.require_memory(self.device, remedy, **self.estimate_memory())
        fingerprint = self.dataset and self.dataset.fingerprint
        settings = (self.config, budget, self.seed, self.dtype)
        key = (settings, fingerprint, self.source_digest)
        save_interval = GPU_SAVE_INTERVAL if self.device.type == "cuda" else 0
        state = ResumeState(self.run_directory, key, self.probe.signature, save_interval)

        if "calibration" not in state:
            data = build_calibration_data(self.source, self.dataset, budget, self.device)
            state.save("calibration", list(data))
        data = CalibrationData(*state.load("calibration", list[Tensor]))
        layerwise_batches = list(data.layerwise.to(self.device).split(budget.batch_size))
        layerwise_batches.append(select_single_token_sequences(data.layerwise).to(self.device))
        distillation_batches = list(data.distillation.to(self.device).split(budget.batch_size))
        should_distill = budget.distillation_steps > 0 and len(distillation_batches) > 1
        hardware.return_freed_memory()

        # The model is the teacher until fit_layers converts it, in place, to the student.
        model = build_model(self.source, dtype=None).to(self.select_model_device()).eval()
        modifies_saved_activations = self.probe.modifies_saved_activations()
        runner = LayerwiseRunner(model, self.device, self.dtype, modifies_saved_activations)
        if f"fisher-{len(model.h) - 1}" not in state:
            statistics = compute_fisher_statistics(runner, data.layerwise, budget.scale)
            for index, fisher in enumerate(statistics):
                state.save(f"fisher-{index}", vars(fisher))
            del statistics
        if should_distill and "teacher-outputs" not in state:
            state.save("teacher-outputs", compute_final_hidden_states(runner, distillation_batches))
        self.fit_layers(runner, layerwise_batches, state)
        hardware.return_freed_memory()

        if should_distill:
            teacher_outputs = state.load("teacher-outputs", list[Tensor])
            distiller = AttentionDistiller(runner, distillation_batches, teacher_outputs)
            improved = distiller.train(budget.distillation_steps, state)
            if not improved:
                for index, block in enumerate(model.h):
                    block.load_state_dict(state.load(f"layer-{index}", StateDict), strict=False)
        return model.cpu().state_dict()

    def select_model_device(self) -> torch.device:
        """The device if the whole model fits there. Otherwise it gets one block at a time."""
        itemsize = self.source.weights["wte.weight"].itemsize
        if self.budget.fits_on_device(self.source.config, itemsize, self.device):
            return self.device
        return torch.device("cpu")

    def estimate_memory(self) -> dict[str, float]:
        """Lower bounds on `self.device`, in bytes."""
        config = self.source.config
        weight_bytes: float = count_parameters(config) * self.source.weights["wte.weight"].itemsize
        if self.select_model_device() != self.device:
            weight_bytes /= config.n_layer
        return {
            "weights": weight_bytes,
            "workspace": self.budget.count_workspace_bytes(self.config),
        }

    def load_hidden_states(self, state: ResumeState) -> tuple[int, HiddenStates]:
        """The index of the first layer that is not yet fitted, and its inputs."""
        layer_index, teacher, student = state.load(
            "hidden-states", tuple[int, list[Tensor], list[Tensor]]
        )
        teacher = [x.to(self.device) for x in teacher]
        student = [x.to(self.device) for x in student]
        return layer_index, HiddenStates(teacher, student)

    def fit_layers(
        self, runner: LayerwiseRunner, batches: list[Tensor], state: ResumeState
    ) -> None:
        """Convert the blocks of `runner.model` in place."""
        blocks = get_blocks(runner.model)
        if "hidden-states" in state:
            first_index, hidden_states = self.load_hidden_states(state)
            log_message(f"Resuming the fit after {first_index} of {len(blocks)} layers.")
        else:
            first_index = 0
            hidden_states = HiddenStates(
                teacher=[runner.embed(batch) for batch in batches],
                student=[runner.embed(batch) for batch in batches],
            )
        runner.free_embedding_and_head()
        student_layers = [block.attn for block in get_blocks(self.build_uninitialized_target())]
        progress = tqdm(
            desc="fitting", total=len(blocks), initial=first_index, unit="layer", leave=False
        )
        for index, (block, attn) in enumerate(zip(blocks, student_layers, strict=True)):
            hardware.return_freed_memory()
            if index >= first_index:
                fisher = FisherStatistics(**state.load(f"fisher-{index}", StateDict))
                fit = LayerFit(runner, self.probe, index, attn, hidden_states)
                weights = fit.run(fisher, self.budget.layer_steps)
                stored = block.state_dict()
                weights = {name: weight.to(stored[name]) for name, weight in weights.items()}
                state.save(f"layer-{index}", weights)
                if state.is_save_due():
                    state.save(
                        "hidden-states", (index + 1, hidden_states.teacher, hidden_states.student)
                    )
                del fit, weights, stored  # before the next layer allocates its own
                progress.update()
            block.attn = attn
            weights = state.load(f"layer-{index}", StateDict)
            block.load_state_dict(weights, strict=False, assign=True)
            block.to(runner.model.device)
        progress.close()
