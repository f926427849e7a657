"""The training loop that all trainers share, and the Muon optimizer of the small models.

The loop covers the learning rate schedule, gradient accumulation across processes, validation and resuming.
"""

import hashlib
import io
import math
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from laneweave.nn.devices import has_bfloat16
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import write_atomically
from laneweave.runtime.progress import Progress
from laneweave.training.loader import INDEX_LOADER, BatchLoader

if TYPE_CHECKING:
    from accelerate import Accelerator

CHECKPOINT_EVERY_S = 60.0
VALIDATION_COUNT = 20
MIN_VALIDATION_INTERVAL_STEPS = 50
MAX_GRADIENT_NORM = 1.0


def create_checkpoint_directory(output_path: Path, *run_inputs: object) -> Path:
    """Create a directory beside ``output_path``. Its name hashes ``run_inputs``, so only the same run resumes there."""
    digest = hashlib.sha256(pickle.dumps(run_inputs)).hexdigest()
    directory = output_path.with_name(f"{output_path.name}.training-{digest[:12]}")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {directory}: {error.strerror}") from None
    return directory


def run_training_loop[Batch](
    optimizers: Sequence[Optimizer],
    compute_loss: Callable[[Batch], Tensor],
    *,
    steps: int,
    warm_up_steps: float,
    checkpoint: Path,
    description: str,
    progress: Progress,
    loader: BatchLoader[Any] = INDEX_LOADER,
    accumulation_steps: int = 1,
    validate: Callable[[], float] | None = None,
    accelerator: Accelerator | None = None,
) -> float:
    """Train the parameters of ``optimizers`` with linear warm-up, cosine decay and gradient clipping.

    Args:
        compute_loss: Maps a batch of ``loader`` to its loss. The loss must depend on the batch and the parameters
            alone, so that a resumed run equals an uninterrupted one.
        checkpoint: The file to save to. If it exists, training resumes from it.
        loader: By default, a batch is its index.
        accumulation_steps: Batches per optimizer step, divided among the processes of ``accelerator``.
        validate: Returns the validation loss.

    Returns:
        With ``validate``, the lowest validation loss, whose parameters are restored. Otherwise the mean training loss
        over the last tenth of the steps.
    """
    state = _TrainingState(optimizers)
    if checkpoint.exists():
        state.load_checkpoint(checkpoint)
    rank = accelerator.process_index if accelerator else 0
    process_count = accelerator.num_processes if accelerator else 1
    autocast = accelerator.autocast if accelerator else nullcontext
    averaged_steps = max(1, steps // 10)
    validation_interval = max(MIN_VALIDATION_INTERVAL_STEPS, steps // VALIDATION_COUNT)
    last_save_s = time.monotonic()
    remaining_steps = range(state.completed_steps, steps)
    batch_indices = list_rank_batches(remaining_steps, accumulation_steps, accelerator)
    with loader.prefetch_batches(batch_indices, state.parameters[0].device) as batches:
        for step in progress(remaining_steps, description, len(remaining_steps)):
            step_loss = state.parameters[0].new_zeros(())
            for batch in islice(batches, len(batch_indices) // len(remaining_steps)):
                with autocast():
                    loss = compute_loss(batch) / accumulation_steps
                loss.backward()
                step_loss += loss.detach()
            if accelerator and process_count > 1:
                _all_reduce_gradients(state.parameters, accelerator)
                step_loss = accelerator.reduce(step_loss, "sum")
            if step >= steps - averaged_steps:
                state.final_loss += step_loss.item() / averaged_steps
            state.apply_gradients(min(1.0, (step + 1) / warm_up_steps) * (1 + math.cos(math.pi * step / steps)) / 2)
            is_last_step = state.completed_steps == steps
            if validate and (state.completed_steps % validation_interval == 0 or is_last_step):
                with torch.no_grad(), autocast():
                    state.record_validation_loss(validate())
            if rank == 0 and (time.monotonic() - last_save_s > CHECKPOINT_EVERY_S or is_last_step):
                state.save_checkpoint(checkpoint)
                last_save_s = time.monotonic()
    state.set_parameters(state.best_parameters or state.parameters)
    return state.best_loss if validate else state.final_loss


def list_rank_batches(steps: range, accumulation_steps: int, accelerator: Accelerator | None) -> list[int]:
    """Return the indices of the batches that this process trains on in ``steps``."""
    offsets = range(accumulation_steps)
    if accelerator:
        offsets = offsets[accelerator.process_index :: accelerator.num_processes]
    return [step * accumulation_steps + offset for step in steps for offset in offsets]


class _TrainingState:
    """Everything that is needed to resume a run."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._base_learning_rates = [group["lr"] for group in self._parameter_groups]
        self.parameters: list[Tensor] = [parameter for group in self._parameter_groups for parameter in group["params"]]
        self.completed_steps = 0
        self.final_loss = 0.0
        self.best_loss = math.inf
        self.best_parameters: list[Tensor] = []

    @property
    def _parameter_groups(self) -> list[dict[str, Any]]:
        # Not cached, because Optimizer.load_state_dict replaces the groups.
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def apply_gradients(self, learning_rate_factor: float) -> None:
        if not nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM).isfinite():
            raise InputError(
                f"training diverged at step {self.completed_steps + 1}, where the gradient norm is not finite: "
                "try another seed (--seed)"
            )
        for group, base_learning_rate in zip(self._parameter_groups, self._base_learning_rates, strict=True):
            group["lr"] = base_learning_rate * learning_rate_factor
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.completed_steps += 1

    def record_validation_loss(self, loss: float) -> None:
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_parameters = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    def set_parameters(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data.copy_(value)

    def save_checkpoint(self, path: Path) -> None:
        contents = {
            "parameters": self.parameters,
            "done": self.completed_steps,
            "late_loss": self.final_loss,
            "best_loss": self.best_loss,
            "best": self.best_parameters,
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }
        buffer = io.BytesIO()
        torch.save(contents, buffer)
        write_atomically(path, buffer.getvalue())

    def load_checkpoint(self, path: Path) -> None:
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True)
            self.set_parameters(contents["parameters"])
            for optimizer, optimizer_state in zip(self._optimizers, contents["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer_state)
            self.completed_steps = contents["done"]
            self.final_loss = contents["late_loss"]
            self.best_loss = contents["best_loss"]
            self.best_parameters = contents["best"]
        except OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError:
            raise InputError(
                f"{path} is not a valid checkpoint of this run: delete it to restart that stage of training"
            ) from None


def _all_reduce_gradients(parameters: Sequence[Tensor], accelerator: Accelerator) -> None:
    """Sum the gradients of ``parameters`` over all processes, in a single exchange."""
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    total = accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "sum")
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, gradient in zip(parameters, total.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)


class Muon(torch.optim.Muon):
    """``torch.optim.Muon``, but in float32 on hardware without bfloat16.

    PyTorch always orthogonalizes in bfloat16, which takes seconds per step where it is emulated.
    """

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with nullcontext() if has_bfloat16(self.param_groups[0]["params"][0].device) else _Float32Mode():
            return super().step(closure)


class _Float32Mode(TorchFunctionMode):
    """Replaces ``torch.bfloat16`` with ``torch.float32`` in the keyword arguments of every PyTorch call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: torch.float32 if value is torch.bfloat16 else value for name, value in (kwargs or {}).items()}
        return func(*args, **kwargs)
