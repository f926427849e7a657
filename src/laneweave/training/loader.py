"""Loading training batches ahead of their step, in the worker processes of a PyTorch ``DataLoader``."""

import gc
import io
import os
import pickle
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from loky import cpu_count
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from laneweave.runtime.errors import InputError

MAX_WORKERS = 256
MAX_DEFAULT_WORKERS = 16
MIN_BATCHES_FOR_WORKERS = 32
"""By default, a run with fewer batches loads them in the training process."""
HAS_SAFE_FORK = sys.platform == "linux"
"""Forked workers start in milliseconds, share the dataset's memory, and do not run the user's script again."""
_ALIGNMENT_BYTES = 64
_WORKER_SWITCH_INTERVAL_S = 0.0002

type _Shard = list[int]


@dataclass(frozen=True)
class BatchLoader[Batch]:
    """Runs ``load_batch`` in worker processes, and yields the results in order."""

    load_batch: Callable[[int], Batch]
    """Maps a batch index to a picklable batch, which may hold arrays and CPU tensors.

    The batch must depend on the index alone, so that neither resuming nor the worker count changes it. The function
    may be any callable, but must not use the GPU, the model or a global random generator.
    """
    workers: int | None = None
    """Worker processes per training process, or 0 for none. ``None`` selects ``get_default_worker_count``."""
    get_shard_key: Callable[[int], Hashable] | None = None
    """Batches of equal key are loaded consecutively by one process, so that ``load_batch`` can cache shared work."""

    @contextmanager
    def prefetch_batches(self, batch_indices: Sequence[int], device: torch.device) -> Iterator[Iterator[Batch]]:
        """Yield an iterator over the batches of distinct ``batch_indices``. No worker outlives the block.

        Args:
            device: The model's device. For a GPU, the batches arrive in pinned memory.
        """
        worker_count = get_default_worker_count(device, len(batch_indices)) if self.workers is None else self.workers
        shards = self._group_into_shards(batch_indices)
        if not worker_count or len(shards) < 2:
            yield map(self.load_batch, batch_indices)
            return
        # Loading one shard before the fork lets the workers inherit compiled kernels and parsed maps.
        first_batches = {index: self.load_batch(index) for index in shards[0]}
        with _start_workers(_ShardDataset(self.load_batch, shards[1:]), worker_count, device) as results:
            yield _order_batches(batch_indices, chain([first_batches], map(_unpack_shard, results)))

    def _group_into_shards(self, batch_indices: Sequence[int]) -> list[_Shard]:
        """Return the indices of each shard, in the order in which training first needs the shards."""
        shards = defaultdict(list)
        for index in batch_indices:
            shards[self.get_shard_key(index) if self.get_shard_key else index].append(index)
        return list(shards.values())


INDEX_LOADER = BatchLoader(lambda batch_index: batch_index, workers=0)
"""For a loss function that takes the batch index."""


def validate_workers(workers: int | None) -> int | None:
    """Return ``workers`` if it is a valid ``BatchLoader.workers`` on this platform."""
    if workers not in (None, *range(MAX_WORKERS + 1)):
        raise InputError(f"workers (--workers) must be an integer from 0 to {MAX_WORKERS}, got {workers!r}")
    if workers and not HAS_SAFE_FORK:
        raise InputError(f"workers (--workers) must be 0 on {sys.platform}, since workers need Linux, got {workers}")
    return workers


def get_default_worker_count(device: torch.device, batch_count: int) -> int:
    """Return all but one of this process's share of the cores for a GPU, and half of them for a model on the CPU.

    The cores are those that the CPU affinity and a container's quota allow, divided among the host's ranks.
    """
    if batch_count < MIN_BATCHES_FOR_WORKERS or not HAS_SAFE_FORK:
        return 0
    core_count = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(MAX_DEFAULT_WORKERS, core_count // 2 if device.type == "cpu" else max(1, core_count - 1))


def _order_batches[Batch](batch_indices: Iterable[int], shards: Iterator[dict[int, Batch]]) -> Iterator[Batch]:
    pending: dict[int, Batch] = {}
    for index in batch_indices:
        if index not in pending:
            shard = next(shards)
            pending.update(shard)
            shard.clear()
        yield pending.pop(index)


class _PackedShard(NamedTuple):
    """A pickle and its out-of-band buffers in one shared tensor, since each shared tensor costs a socket handshake."""

    data: Tensor
    spans: np.ndarray
    """(buffers + 1, 2) start and end offsets in ``data``. The first span is the pickle."""


class _ShardDataset(Dataset[_PackedShard | InputError]):
    def __init__(self, load_batch: Callable[[int], object], shards: Sequence[_Shard]) -> None:
        self._load_batch = load_batch
        self._shards = shards

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, shard_index: int) -> _PackedShard | InputError:
        try:
            return _pack_shard({index: self._load_batch(index) for index in self._shards[shard_index]})
        except InputError as error:
            return error  # If it were raised, DataLoader would put a traceback into the message.


class _TensorPickler(pickle.Pickler):
    """Pickles tensors as NumPy arrays, whose data protocol 5 passes out of band."""

    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, Tensor) else NotImplemented


def _pack_shard(batches: dict[int, object]) -> _PackedShard:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _TensorPickler(stream, 5, buffer_callback=buffers.append).dump(batches)
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = np.array([part.nbytes for part in parts])
    offsets = np.cumsum([0, *(sizes + -sizes % _ALIGNMENT_BYTES)])
    try:
        data = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(int(offsets[-1])))
    except RuntimeError as error:
        raise InputError(
            f"a loader worker cannot allocate {offsets[-1] / 1e6:.0f} MB of shared memory ({error}): enlarge /dev/shm "
            "(docker run --shm-size), or lower workers (--workers)"
        ) from None
    spans = np.column_stack((offsets[:-1], offsets[:-1] + sizes))
    destination = memoryview(data.numpy())
    for part, (start, end) in zip(parts, spans.tolist(), strict=True):
        destination[start:end] = part
    return _PackedShard(data, spans)


def _unpack_shard(result: _PackedShard | InputError) -> dict[int, Any]:
    """Return the batches by index. Their arrays are views of ``result.data``."""
    if isinstance(result, InputError):
        raise result
    data = memoryview(result.data.numpy())
    stream, *buffers = (data[start:end] for start, end in result.spans.tolist())
    return pickle.loads(stream, buffers=buffers)


def _initialize_worker(_worker_id: int) -> None:
    gc.freeze()  # Collecting an inherited CUDA tensor would abort the worker.
    threadpool_limits(1)
    # A thread of the worker answers the training process's request for a result, and must get the GIL promptly.
    sys.setswitchinterval(_WORKER_SWITCH_INTERVAL_S)


@contextmanager
def _start_workers(dataset: _ShardDataset, worker_count: int, device: torch.device) -> Iterator[Iterator[Any]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")  # The caller may ask for more than the cores.
        results: Any = iter(
            DataLoader(
                dataset,
                batch_size=None,
                num_workers=min(worker_count, len(dataset)),
                collate_fn=lambda result: result,
                pin_memory=device.type == "cuda",
                worker_init_fn=_initialize_worker,
                multiprocessing_context="fork",
                generator=torch.Generator(),  # Otherwise it would advance the global generator.
            )
        )
    try:
        yield results
    except RuntimeError as error:
        # PyTorch raises this from a SIGCHLD handler, so it can come from anywhere in the block.
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise InputError(
            "a loader worker died, perhaps for lack of memory: lower workers (--workers), and run the command again"
        ) from None
    finally:
        # The public route is garbage collection, which a traceback that refers to the iterator would delay.
        results._shutdown_workers()
