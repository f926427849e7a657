"""The files that all camera log layouts have in common: listings, splits, lidar sweeps and ground truth."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from laneweave.formats.cameras.validation import SPLITS
from laneweave.formats.ground_truth import LazyTruthMap, find_truth_files
from laneweave.formats.parsing.file_errors import translate_os_errors, translate_read_errors
from laneweave.formats.parsing.json_values import decode_json
from laneweave.formats.parsing.limits import SETTINGS_BYTES, SWEEP_BYTES
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError


def list_names(directory: Path) -> frozenset[str]:
    """Return the names in ``directory`` except hidden ones, or an empty set if it does not exist."""
    names = os.listdir(directory) if directory.is_dir() else ()  # noqa: PTH208 (a Path for each name is slow)
    return frozenset(name for name in names if not name.startswith("."))


class FileIndex:
    """Finds files under ``root`` with one cached listing per directory, instead of one system call per file."""

    def __init__(self, root: Path) -> None:
        self._list_directory = cache(lambda relative: (root / relative, list_names(root / relative)))

    def find_file(self, relative_path: str) -> Path | None:
        """Return the file at ``relative_path``, which uses forward slashes, if it exists."""
        parent, _, name = relative_path.rpartition("/")
        directory, names = self._list_directory(parent)
        return directory / name if name in names else None

    def find_annotation(self, kind: str, camera: str, image: Path) -> Path | None:
        """Return the PNG of ``kind``, which is ``depth``, ``labels`` or ``occluders``, for ``image`` if it exists."""
        return self.find_file(f"{kind}/{camera}/{image.stem}.png")


def read_json[T](path: Path, decoder: msgspec.json.Decoder[T], hint: str = "") -> T:
    """Decode a small, possibly hand-written JSON file. ``hint`` is appended to a decoding error."""
    with translate_read_errors(path, "JSON file", SETTINGS_BYTES):
        content = path.read_text(encoding="utf-8-sig").encode()
    return decode_json(decoder, content, str(path), hint)


def read_splits(path: Path, *, ignore_unknown_keys: bool = False) -> dict[str, str]:
    """Return the split of each log that the ``splits.json`` at ``path`` names. A missing file names none."""
    if not path.exists():
        return {}
    splits: dict[str, str] = {}
    for split, names in read_json(path, msgspec.json.Decoder(dict[str, list[str]])).items():
        if split in SPLITS:
            for name in names:
                if splits.setdefault(name, split) != split:
                    raise InputError(f"{path}: {name!r} is in both {splits[name]} and {split}: remove it from one")
        elif not ignore_unknown_keys:
            raise InputError(f"{path}: each key must be train, val or test, got {split!r}")
    return splits


def read_sweep(
    path: Path, read_points: Callable[[Path], np.ndarray], target_from_source: Floats | None = None
) -> Floats:
    """Return the finite (N, 3) points of a lidar sweep, after checking the file's size.

    Args:
        path: The sweep's file.
        read_points: Decodes the file to (N, 3) points in metres.
        target_from_source: A (4, 4) transform to apply to the points.
    """
    with translate_os_errors(path):
        SWEEP_BYTES.check_count(path.stat().st_size, path)
    points_m = read_points(path)
    # Lidar drivers write NaN for a beam without a return.
    points_m = points_m[np.isfinite(points_m).all(axis=1)].astype(np.float64)
    if target_from_source is None:
        return points_m
    return points_m @ target_from_source[:3, :3].T + target_from_source[:3, 3]


def index_truths(path: Path) -> dict[str, LazyTruthMap]:
    """Return by name the ground truth maps in a file or directory, without reading them."""
    return {name: LazyTruthMap(file) for name, file in find_truth_files(path).items()}


def index_optional_truths(directory: Path) -> dict[str, LazyTruthMap]:
    """Return ``index_truths(directory)``, or nothing if the directory is missing or empty."""
    return index_truths(directory) if any(directory.glob("[!.]*")) else {}


def find_log_truth(log_name: str, site: str, truths: Mapping[str, LazyTruthMap]) -> LazyTruthMap | None:
    """Return the map named ``log_name``, or else the one named ``site``."""
    return truths.get(log_name) or truths.get(site)
