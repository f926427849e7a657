from pathlib import Path

import pytest
import torch

import laneweave as lw
from laneweave.runtime.progress import skip_progress
from laneweave.training import loop
from laneweave.training.config import StageConfig, serialize_recipe


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def train_linear_model(checkpoint, interrupt_at=None):
    """Return the final loss, the trained weights and the first step that ran."""
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 1)
    executed_steps = []

    def compute_loss(step):
        if step == interrupt_at:
            raise KeyboardInterrupt
        executed_steps.append(step)
        return (network(torch.tensor([1.0, step, -2.0])) - 1).square().sum()

    optimizers = [torch.optim.AdamW(network.parameters(), 0.1)]
    options = {"steps": 20, "warm_up_steps": 2, "description": "", "progress": skip_progress}
    loss = loop.run_training_loop(optimizers, compute_loss, checkpoint=checkpoint, **options)
    return loss, network.weight.tolist(), executed_steps[0]


def test_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", -1)
    expected_loss, expected_weights, _ = train_linear_model(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_linear_model(tmp_path / "interrupted", interrupt_at=7)
    assert train_linear_model(tmp_path / "interrupted") == (expected_loss, expected_weights, 7)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: torch.save({"parameters": [torch.zeros(3)]}, path),
        lambda path: torch.save(TouchOnUnpickle(path.with_name("executed")), path),
    ],
    ids=["empty", "truncated", "other run", "pickled code"],
)
def test_resume_rejects_corrupt_checkpoint_without_executing_it(corrupt_file, tmp_path):
    path = tmp_path / "stage.pt"
    train_linear_model(path)
    corrupt_file(path)
    with pytest.raises(lw.InputError, match=r"stage\.pt is not a valid checkpoint"):
        train_linear_model(path)
    assert list(tmp_path.iterdir()) == [path]


def test_serialize_recipe_keeps_stored_key_of_accumulation_steps():
    stage = StageConfig(1, batch_size=2, accumulation_steps=3, learning_rate=0.1, warm_up_steps=4)
    stored = serialize_recipe({"stages": {"fusion": stage}})["stages"]["fusion"]
    assert list(stored.items())[:3] == [("steps", 1), ("batch_size", 2), ("parts", 3)]


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_muon_step_differs_from_pytorch_only_by_precision(has_bfloat16, monkeypatch):
    monkeypatch.setattr(loop, "has_bfloat16", lambda _: has_bfloat16)
    actual = torch.nn.Parameter(torch.zeros(24, 16))
    expected = torch.nn.Parameter(torch.zeros(24, 16))
    for optimizer_class, weight in ((loop.Muon, actual), (torch.optim.Muon, expected)):
        weight.grad = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))
        optimizer_class([weight]).step()
    assert torch.equal(actual, expected) == has_bfloat16
    assert (actual - expected).norm() < 0.05 * expected.norm()
