"""The prefetching loader: order, parallelism, errors and cleanup."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch

import laneweave as lw
from laneweave.training import config, loader
from laneweave.training.loader import BatchLoader, get_default_worker_count, validate_workers

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def check_no_worker_survives():
    previous_children = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= previous_children


def load_all(batch_loader, indices):
    with batch_loader.prefetch_batches(indices, CPU) as batches:
        return list(batches)


def load_mixed_batch(index):
    values = np.random.default_rng(index).normal(size=(3, index))
    return {"index": index, "odd_bytes": np.arange(index, dtype=np.uint8), "tensor": torch.from_numpy(values).T[::2]}


def test_workers_yield_same_batches_in_same_order_without_advancing_global_generator():
    indices = [4, 0, 9, 2, 7]
    generator_state = torch.get_rng_state()
    batches = load_all(BatchLoader(load_mixed_batch, workers=2), indices)
    torch.testing.assert_close(batches, list(map(load_mixed_batch, indices)), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_interleaved_shards_each_load_in_one_process():
    batch_loader = BatchLoader(lambda index: (index, os.getpid()), workers=2, get_shard_key=lambda index: index % 3)
    indices, process_ids = zip(*load_all(batch_loader, range(9)), strict=True)
    assert indices == tuple(range(9))
    assert process_ids == process_ids[:3] * 3
    assert len(set(process_ids)) == 3


def test_workers_load_concurrently_before_batches_are_requested():
    barrier = multiprocessing.get_context("fork").Barrier(3, timeout=30)
    with BatchLoader(lambda index: index and barrier.wait(), workers=2).prefetch_batches(range(3), CPU):
        assert barrier.wait() in range(3)


def test_input_error_in_worker_keeps_its_message():
    def load_batch(index):
        if index == 2:
            raise lw.InputError("cannot read the image a.jpg")

    with pytest.raises(lw.InputError, match=r"^cannot read the image a\.jpg$"):
        load_all(BatchLoader(load_batch, workers=1), range(4))


def test_killed_worker_is_reported():
    with pytest.raises(lw.InputError, match=r"worker died.*--workers"):
        load_all(BatchLoader(lambda index: index == 2 and os.kill(os.getpid(), signal.SIGKILL), workers=1), range(4))


def test_full_shared_memory_is_reported(monkeypatch):
    def fail_allocation(_):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", fail_allocation)
    with pytest.raises(lw.InputError, match=r"No space left.*/dev/shm"):
        load_all(BatchLoader(str, workers=1), range(2))


def test_interrupt_stops_workers_with_pending_batches():
    batch_loader = BatchLoader(lambda _: time.sleep(0.01) or os.getpid(), workers=1)
    with pytest.raises(KeyboardInterrupt), batch_loader.prefetch_batches(range(10_000), CPU) as batches:
        _, worker_id = next(batches), next(batches)
        raise KeyboardInterrupt
    with pytest.raises(ProcessLookupError):
        os.kill(worker_id, 0)


@pytest.mark.parametrize(
    ("device", "core_count", "rank_count", "batch_count", "expected"),
    [
        ("cpu", 1, 1, 1000, 0),
        ("cpu", 8, 1, 1000, 4),
        ("cpu", 8, 1, 10, 0),
        ("cuda", 1, 1, 1000, 1),
        ("cuda", 32, 4, 1000, 7),
        ("cuda", 128, 1, 1000, 16),
    ],
)
def test_default_worker_count_divides_cores_among_ranks(
    monkeypatch, device, core_count, rank_count, batch_count, expected
):
    monkeypatch.setattr(loader, "cpu_count", lambda: core_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert get_default_worker_count(torch.device(device), batch_count) == expected


@pytest.mark.parametrize("workers", [-1, 1.5, 10_000])
def test_invalid_worker_count_is_rejected(workers):
    with pytest.raises(lw.InputError, match=rf"--workers.*got {workers}"):
        validate_workers(workers)


def test_create_accelerator_assigns_rank_before_it_uses_device(monkeypatch):
    calls = []
    monkeypatch.setattr(config, "PartialState", lambda **_: calls.append("assign rank"))
    monkeypatch.setattr(config, "select_device", lambda name: calls.append(f"use {name}") or CPU)
    monkeypatch.setattr(config, "Accelerator", lambda **_: None)
    config.create_accelerator("cuda")
    assert calls == ["assign rank", "use cuda"]
