"""Which passes could have reported a crossing: those on its road that had all of it in range."""

import numpy as np

from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Ints
from laneweave.model.categories import CROSSING_ID

MAX_SMALL_WINDOW_RATIO = 0.7
"""Of the area of the largest window that detected a crossing. A similar window would have reported it clipped too."""
MAX_MISS_RATIO = 0.4


def find_clipped_misses(passes: Records, queries: Records, category_ids: Ints, frames: Records) -> Bools:
    """Return which ``passes`` miss a crossing that most of their windows clip, while a larger window detected it.

    Args:
        passes: ``PASS_EVIDENCE`` at the vertices ``queries``, which have ``category_ids``.
        frames: The ``FRAME_VIEW`` of all drives, in order of drive.
    """
    is_clipped = np.zeros(len(passes), bool)
    crossing_rows = np.flatnonzero(category_ids[passes["query"]] == CROSSING_ID)
    if not len(crossing_rows):
        return is_clipped
    frames_by_drive = np.split(frames, np.searchsorted(frames["drive"], np.arange(1, frames["drive"][-1] + 1)))
    areas_m2 = np.zeros(len(frames_by_drive))
    areas_m2[frames["drive"]] = (frames["x_max"] - frames["x_min"]) * (frames["y_max"] - frames["y_min"])
    line_ids = queries["line"][passes["query"][crossing_rows]]
    for rows in np.split(crossing_rows, np.flatnonzero(np.diff(line_ids)) + 1):
        drives = passes["drive"][rows]
        is_miss = passes["ratio"][rows] < MAX_MISS_RATIO
        is_small = areas_m2[drives] < MAX_SMALL_WINDOW_RATIO * areas_m2[drives[~is_miss]].max(initial=0)
        outline = queries[np.unique(passes["query"][rows])]
        for drive in np.unique(drives[is_miss & is_small]):
            is_inside = _flag_vertices_in_windows(frames_by_drive[drive], outline)
            # A pass that reports the crossing only when it is whole has about this fraction as its support ratio.
            if is_inside.all(axis=0).sum() <= MAX_MISS_RATIO * is_inside.any(axis=0).sum():
                is_clipped[rows[is_miss & (drives == drive)]] = True
    return is_clipped


def orient_crossings_along_road(queries: Records, category_ids: Ints) -> Records:
    """Return a copy of the vertices ``queries`` in which each crossing has the direction of the road that it spans.

    That is the normal of its long edges. Near an overpass, only frames with that heading are on the crossing's level.
    """
    rows = np.flatnonzero(category_ids == CROSSING_ID)
    line_ids = queries["line"][rows]
    # Squaring a tangent doubles its angle, so that opposite edges add up.
    axes = (queries["dx"][rows] + 1j * queries["dy"][rows]) ** 2
    long_axes_rad = np.arctan2(np.bincount(line_ids, axes.imag), np.bincount(line_ids, axes.real))[line_ids] / 2
    oriented = queries.copy()
    oriented["dx"][rows] = -np.sin(long_axes_rad)
    oriented["dy"][rows] = np.cos(long_axes_rad)
    return oriented


def _flag_vertices_in_windows(frames: Records, outline: Records) -> Bools:
    """Return the (V, F) mask of the vertices ``outline`` within the window of each of ``frames``."""
    positions_m = to_complex(np.column_stack((outline["x"], outline["y"])))[:, None]
    ego_m = (positions_m - frames["x"] - 1j * frames["y"]) * (frames["cos"] - 1j * frames["sin"])
    is_inside_x = (frames["x_min"] < ego_m.real) & (ego_m.real < frames["x_max"])
    is_inside_y = (frames["y_min"] < ego_m.imag) & (ego_m.imag < frames["y_max"])
    return np.asarray(is_inside_x & is_inside_y)
