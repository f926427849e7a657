"""The training loop's learning rate schedule, gradient accumulation and model selection."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from laneweave.runtime.progress import skip_progress
from laneweave.training.loop import run_training_loop


@pytest.fixture
def weight():
    return torch.nn.Parameter(torch.zeros(()))


@pytest.fixture
def options(tmp_path):
    return {"checkpoint": tmp_path / "checkpoint.pt", "description": "", "progress": skip_progress}


def test_training_loop_accumulates_gradients_under_warm_up_and_cosine_decay(weight, options):
    history = []

    def compute_loss(batch_index):
        history.append(weight.item())
        return -weight * (0.2, 0.8)[batch_index % 2]

    optimizers = [torch.optim.SGD([weight], 1.0)]
    run_training_loop(optimizers, compute_loss, steps=10, warm_up_steps=2, accumulation_steps=2, **options)
    learning_rates = [min(1, (step + 1) / 2) * (1 + math.cos(math.pi * step / 10)) / 2 for step in range(9)]
    assert np.diff(history[::2]) == pytest.approx(0.5 * np.array(learning_rates), abs=1e-6)


def test_training_loop_sums_the_final_loss_over_processes(weight, options):
    """The accelerator simulates the first of two processes that compute the same loss."""
    accelerator = SimpleNamespace(
        process_index=0, num_processes=2, autocast=nullcontext, reduce=lambda tensor, _: 2 * tensor
    )
    options |= {"steps": 1, "warm_up_steps": 1, "accumulation_steps": 2, "accelerator": accelerator}
    assert run_training_loop([torch.optim.SGD([weight])], lambda _: weight + 3, **options) == 3


def test_training_loop_restores_the_weights_with_the_best_validation_loss(weight, options):
    history = []

    def compute_validation_loss():
        history.append(weight.item())
        return abs(weight.item() - 1)

    options |= {"steps": 500, "warm_up_steps": 1, "validate": compute_validation_loss}
    best_loss = run_training_loop([torch.optim.SGD([weight], 0.01)], lambda _: -weight, **options)
    assert history[-1] > 2
    assert weight.item() == min(history, key=lambda value: abs(value - 1))
    assert best_loss == abs(weight.item() - 1)
