"""Array type aliases, and the array operations that records share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laneweave.runtime.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def freeze_floats(values: ArrayLike, name: str) -> Floats:
    """Return a read-only float64 copy, so that the caller cannot modify a validated record. ``name`` is for errors."""
    try:
        array = np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of numbers: {error}") from None
    array.flags.writeable = False
    return array


def compute_offsets(sizes: ArrayLike) -> Ints:
    """Return the (N + 1,) offsets of N consecutive ranges with the given ``sizes``."""
    return np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))


def concatenate_records(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate structured arrays as raw bytes. ``np.concatenate`` copies field by field, which is far slower."""
    return parts[0] if len(parts) == 1 else np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
