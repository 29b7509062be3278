"""End-to-end distillation of the attention layers, after the layerwise fit.

It needs data that the layerwise fit did not see, because that fit overfits its own, especially at
copying. The backward pass recomputes one block at a time and Adafactor's state is small, so it
needs little more memory than the attention layers in float32.
"""

from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from nanogqa.conversion.layerwise import LayerwiseRunner, get_blocks
from nanogqa.conversion.resume_state import ResumeState
from nanogqa.utils import hardware

LR_SCALE = 17.0  # peak lr = min(MAX_RELATIVE_LR, LR_SCALE / n_embd / sqrt(steps)) * RMS(weight)
MAX_RELATIVE_LR = 0.01
WARMUP_STEPS = 4
SAVE_INTERVAL = 10  # steps


class DistillationState(TypedDict):
    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, object]


def compute_final_hidden_states(runner: LayerwiseRunner, batches: list[Tensor]) -> list[Tensor]:
    """The last block's output for each batch, which is far smaller to store than the logits."""
    hidden_states = [runner.embed(idx) for idx in batches]
    for block in tqdm(get_blocks(runner.model), "running the teacher", unit="layer", leave=False):
        device_block = runner.copy_to_device(block)
        for index, x in enumerate(hidden_states):
            hidden_states[index] = runner.forward(device_block, x)
    return [x.to("cpu", runner.dtype) for x in hidden_states]


class AttentionDistiller:
    def __init__(
        self, runner: LayerwiseRunner, batches: list[Tensor], teacher_outputs: list[Tensor]
    ) -> None:
        """The student is `runner.model`. Batch 0 is the validation batch.

        `teacher_outputs` are the teacher's `compute_final_hidden_states` for `batches`.
        """
        self.runner = runner
        self.batches = batches
        self.teacher_outputs = teacher_outputs
        self.blocks = get_blocks(runner.model)
        self.attention_layers = nn.ModuleList(block.attn for block in self.blocks)
        parameters = self.attention_layers.parameters()
        self.optimizer = torch.optim.Adafactor(parameters, eps=(1e-15, 1e-3))

    def compute_hidden_states(self, batch_index: int) -> list[Tensor]:
        """Each block's input, and then the last block's output."""
        hidden_states = [self.runner.embed(self.batches[batch_index])]
        for block in map(self.runner.copy_to_device, self.blocks):
            hidden_states.append(self.runner.forward(block, hidden_states[-1]))
        return hidden_states

    def compute_loss(self, batch_index: int, student_output: Tensor) -> Tensor:
        """Cross-entropy with the teacher, at every second position because lm_head is slow."""
        teacher_output = self.teacher_outputs[batch_index].to(student_output)
        student_logits = self.runner.compute_logits(student_output[:, ::2]).flatten(0, 1)
        teacher_logits = self.runner.compute_logits(teacher_output[:, ::2]).flatten(0, 1)
        return F.cross_entropy(student_logits, teacher_logits.softmax(-1))

    def compute_validation_loss(self) -> Tensor:
        return self.compute_loss(0, self.compute_hidden_states(0)[-1])

    def train_step(self, batch_index: int) -> None:
        """Update each layer as soon as it has gradients, so only one layer's are in memory."""
        *inputs, output = self.compute_hidden_states(batch_index)
        with self.runner.enable_grad():
            loss = self.compute_loss(batch_index, output.requires_grad_())
            (grad,) = torch.autograd.grad(loss, output)
        for block in reversed(self.blocks):
            device_block = self.runner.copy_to_device(block)
            device_block.attn.requires_grad_()
            x = inputs.pop().requires_grad_()
            with self.runner.enable_grad():
                self.runner.forward(device_block, x).backward(grad)
            assert x.grad is not None
            grad = x.grad
            pairs = zip(block.attn.parameters(), device_block.attn.parameters(), strict=True)
            for parameter, copy in pairs:
                parameter.grad = None if copy.grad is None else copy.grad.to(parameter)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, step_count: int, resume_state: ResumeState) -> bool:
        """Train the student in place, and return whether the validation loss decreased."""
        stored_dtype = self.blocks[0].attn.c_attn.weight.dtype
        self.attention_layers.float()
        hardware.return_freed_memory()
        initial_loss = self.compute_validation_loss()
        first_step = self.load_state(resume_state) if "distillation" in resume_state else 0
        n_embd = self.runner.model.config.n_embd
        peak_lr = min(MAX_RELATIVE_LR, LR_SCALE / n_embd / step_count**0.5)
        steps = range(first_step, step_count)
        for step in tqdm(steps, "distilling", total=step_count, initial=first_step, leave=False):
            lr = peak_lr * min((step + 1) / WARMUP_STEPS, 1 - step / step_count)
            self.optimizer.param_groups[0]["lr"] = lr
            self.train_step(1 + step % (len(self.batches) - 1))
            if (step + 1) % SAVE_INTERVAL == 0 and resume_state.is_save_due():
                self.save_state(resume_state, step + 1)
        improved = bool(self.compute_validation_loss() < initial_loss)
        self.attention_layers.to(stored_dtype)
        return improved

    def save_state(self, resume_state: ResumeState, step: int) -> None:
        state = DistillationState(
            step=step,
            weights=self.attention_layers.state_dict(),
            optimizer=self.optimizer.state_dict(),
        )
        resume_state.save("distillation", state)

    def load_state(self, resume_state: ResumeState) -> int:
        """Returns the number of completed steps."""
        state = resume_state.load("distillation", DistillationState)
        self.attention_layers.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["step"]
