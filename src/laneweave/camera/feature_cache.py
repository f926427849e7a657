"""A cache of BEV features by frame id, with a memory limit and overflow to disk."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import safetensors.torch
from torch import Tensor

from laneweave.runtime.filesystem import write_atomically


class FeatureCache:
    """Spills the least recently used tensors to temporary files, which are deleted with the cache."""

    def __init__(self, memory_bytes: int) -> None:
        self._free_bytes = memory_bytes
        self._in_memory: OrderedDict[int, Tensor] = OrderedDict()
        self._on_disk: set[int] = set()

    @cached_property
    def _directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="laneweave-")

    def _get_path(self, frame_id: int) -> Path:
        return Path(self._directory.name, str(frame_id))

    def __contains__(self, frame_id: object) -> bool:
        return frame_id in self._in_memory or frame_id in self._on_disk

    def __len__(self) -> int:
        return len(self._in_memory) + len(self._on_disk)

    def __getitem__(self, frame_id: int) -> Tensor:
        if frame_id in self._on_disk:
            return safetensors.torch.load(self._get_path(frame_id).read_bytes())["bev"]
        self._in_memory.move_to_end(frame_id)
        return self._in_memory[frame_id]

    def __setitem__(self, frame_id: int, features: Tensor) -> None:
        self._in_memory[frame_id] = features
        self._free_bytes -= features.nbytes
        while self._free_bytes < 0:
            oldest_id, oldest_features = self._in_memory.popitem(last=False)
            write_atomically(self._get_path(oldest_id), safetensors.torch.save({"bev": oldest_features}))
            self._on_disk.add(oldest_id)
            self._free_bytes += oldest_features.nbytes

    def discard_frames(self, frame_ids: Iterable[int]) -> None:
        """Remove the entries of ``frame_ids`` from memory and disk, ignoring absent ones."""
        for frame_id in frame_ids:
            if frame_id in self._in_memory:
                self._free_bytes += self._in_memory.pop(frame_id).nbytes
            elif frame_id in self._on_disk:
                self._on_disk.remove(frame_id)
                self._get_path(frame_id).unlink()
