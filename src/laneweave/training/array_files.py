"""Arrays that a training run computes once, and keeps so that it can resume."""

from pathlib import Path

import numpy as np

from laneweave.runtime.filesystem import replace_atomically


def write_array(path: Path, values: np.ndarray) -> None:
    """Write a ``.npy`` file atomically."""
    with replace_atomically(path, ".npy") as temporary_path:
        np.save(temporary_path, values)
