"""A whole training step as one CUDA graph, for steps whose time is that of launching kernels.

A graph repeats the kernels of one step on the same memory, and runs no Python. The batch and the
scheduled values are therefore copied into device tensors before each replay. A replay reads the
generator's current seed, so its dropout masks are those of the eager step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from nanogqa.inference.cuda.graph import GraphCapturer
from nanogqa.model import GPT
from nanogqa.utils.console import log_message

MicroBatches = Iterable[tuple[Tensor, Tensor]]
TrainStep = Callable[[MicroBatches], Tensor]

# The keys of a param group that may change between steps. The optimizer gets them as tensors.
SCHEDULED_KEYS = ("lr",)
VERIFY_INTERVAL = 1000  # steps. Verifying again detects Python state that an edit changes slowly
LOSS_TOLERANCE = 0.01  # relative
# Relative. CUDA's backward pass is not deterministic, and Muon amplifies its rounding errors.
UPDATE_TOLERANCE = 0.1


class ScheduledValues:
    """A device tensor for each of SCHEDULED_KEYS in each param group."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.entries = [
            (group, key, torch.zeros((), device=device))
            for group in optimizer.param_groups
            for key in SCHEDULED_KEYS
            if key in group
        ]

    def copy_to_device(self) -> None:
        for group, key, tensor in self.entries:
            tensor.fill_(group[key])

    def replace_with_tensors(self) -> None:
        for group, key, tensor in self.entries:
            group[key] = tensor

    def multiply_values(self, factor: float) -> None:
        for group, key, _ in self.entries:
            group[key] = group[key] * factor


def get_constants(optimizer: Optimizer) -> list[tuple[str, object]]:
    """The optimizer's Python values that a graph fixes."""
    return [
        (key, value)
        for table in (vars(optimizer), *optimizer.param_groups, *optimizer.state.values())
        for key, value in table.items()
        if isinstance(value, int | float | tuple) and key not in SCHEDULED_KEYS
    ]


def find_tensors(tree: object) -> list[Tensor]:
    """The distinct tensors in nested lists, tuples and dicts."""
    return list(dict.fromkeys(leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)))


@contextmanager
def preserve_state(model: GPT, optimizer: Optimizer) -> Iterator[None]:
    """Undo any steps: restore the weights, buffers, optimizer and random generators in place."""
    tables = [vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]
    saved_tables = [dict(table) for table in tables]
    tensors = find_tensors([*model.parameters(), *model.buffers(), *tables])
    saved_tensors = [tensor.detach().clone() for tensor in tensors]
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            yield
    finally:
        model.zero_grad()
        for table, saved_table in zip(tables, saved_tables, strict=True):
            table.clear()
            table.update(saved_table)
        for tensor, saved_tensor in zip(tensors, saved_tensors, strict=True):
            tensor.detach().copy_(saved_tensor)


def flatten_state(model: GPT, optimizer: Optimizer) -> dict[str, Tensor]:
    """One vector for the weights, and one for each key of the optimizer's state."""
    groups: defaultdict[str, list[Tensor]] = defaultdict(list)
    groups["weights"] += model.parameters()
    groups["buffers"] += model.buffers()
    for state in optimizer.state.values():
        for key, value in state.items():
            groups[key] += find_tensors(value)
    return {
        name: torch.cat([tensor.detach().float().flatten() for tensor in tensors]).nan_to_num_()
        for name, tensors in groups.items()
        if tensors
    }


class GraphedStep:
    """Calls like `train_step`. After any failure it warns once, and then calls `train_step`."""

    def __init__(self, train_step: TrainStep, model: GPT, optimizer: Optimizer) -> None:
        self.train_step = train_step
        self.model = model
        self.optimizer = optimizer
        self.scheduled_values = ScheduledValues(optimizer, model.device)
        self.constants = get_constants(optimizer)
        self.inputs: list[tuple[Tensor, Tensor]] = []
        self.replay: Callable[[], Tensor] | None = None
        self.step_count = 0
        self.has_failed = False

    def __call__(self, micro_batches: MicroBatches) -> Tensor:
        """The next call overwrites the returned loss."""
        if self.has_failed:
            return self.train_step(micro_batches)
        micro_batches = list(micro_batches)
        try:
            self.prepare_graph(micro_batches)
        except Exception as error:  # if the graph is not the cause, the eager step raises it again
            self.has_failed = True
            self.replay = None
            reason = str(error).partition("\n")[0]
            log_message(f"Training without a CUDA graph: {reason}")
        self.step_count += 1
        return self.train_step(micro_batches) if self.has_failed else self.run_graph(micro_batches)

    def prepare_graph(self, micro_batches: list[tuple[Tensor, Tensor]]) -> None:
        """Raise unless a replay computes the eager step. The training state does not change."""
        self.check_constants()
        if [x.shape for x, _ in micro_batches] != [x.shape for x, _ in self.inputs]:
            self.replay = None  # the first step, or a larger batch under batch_warmup
            self.step_count = 0
            self.inputs = [(x.clone(), y.clone()) for x, y in micro_batches]
            with preserve_state(self.model, self.optimizer):
                self.scheduled_values.copy_to_device()
                self.scheduled_values.replace_with_tensors()
                self.replay = GraphCapturer().capture(partial(self.train_step, self.inputs))
                self.check_constants()
        if self.step_count % VERIFY_INTERVAL == 0:
            self.verify_graph(micro_batches)

    def check_constants(self) -> None:
        constants = get_constants(self.optimizer)
        if constants != self.constants:
            keys = sorted({key for key, _ in set(constants) ^ set(self.constants)})
            raise RuntimeError(
                f"the optimizer's {', '.join(keys)} changes between steps, and is not a tensor or "
                f"one of SCHEDULED_KEYS in {__name__}"
            )

    def run_graph(self, micro_batches: MicroBatches) -> Tensor:
        assert self.replay
        for (input_x, input_y), (x, y) in zip(self.inputs, micro_batches, strict=True):
            input_x.copy_(x)
            input_y.copy_(y)
        self.scheduled_values.copy_to_device()
        return self.replay()

    def run_trial(
        self, train_step: TrainStep, micro_batches: MicroBatches
    ) -> tuple[list[float], dict[str, Tensor]]:
        """The losses and the final state of two steps, which are then undone.

        They differ in their seeds, batches and scheduled values. The second one also has gradients
        for all weights of a new model, whose zero c_proj blocks them in the first.
        """
        losses = []
        with preserve_state(self.model, self.optimizer):
            for index in range(2):
                torch.manual_seed(index)
                micro_batches = [(x.roll(1, 1), y.roll(1, 1)) for x, y in micro_batches]
                losses.append(train_step(micro_batches).item())
                self.scheduled_values.multiply_values(0.5)
            return losses, flatten_state(self.model, self.optimizer)

    def verify_graph(self, micro_batches: MicroBatches) -> None:
        initial_state = flatten_state(self.model, self.optimizer)
        expected_losses, expected_state = self.run_trial(self.train_step, micro_batches)
        losses, state = self.run_trial(self.run_graph, micro_batches)
        for loss, expected_loss in zip(losses, expected_losses, strict=True):
            if not math.isclose(loss, expected_loss, rel_tol=LOSS_TOLERANCE):
                raise RuntimeError(f"its loss is {loss:.4g}, the eager step's {expected_loss:.4g}")
        for name, expected in expected_state.items():
            error = (state[name] - expected).norm()
            if not error <= UPDATE_TOLERANCE * (expected - initial_state[name]).norm():
                raise RuntimeError(f"its update of {name} differs from the eager step's")
