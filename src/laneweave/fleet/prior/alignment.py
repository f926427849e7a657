"""Aligning drives to a fixed map. The map enters the pose graph as a fixed twin of each drive."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.pipeline import align_submaps
from laneweave.fleet.alignment.priors import MIN_STD_M
from laneweave.fleet.alignment.submaps import (
    CATEGORY_WEIGHTS,
    POINT_SPACING_M,
    SUBMAP_POINT_DTYPE,
    SUBMAP_RADIUS_M,
    DriveSubmaps,
    Submaps,
    build_submaps,
)
from laneweave.fleet.map_samples import SAMPLE_SPACING_M, MapSamples
from laneweave.geometry.jit import Records
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import Map, MapElement
from laneweave.model.arrays import Floats, compute_offsets
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.map import Alignment

MAP_POINT_WEIGHT = 0.8
"""That of a well supported point of a drive's submap."""
DUPLICATE_DISTANCE_M = 1.2
"""Closer points of one category share their weight, since a map may store a line twice."""
SEARCH_MARGIN_M = 60.0
"""The largest pose error that alignment recognizes."""


def align_to_prior(
    full_drives: Sequence[DriveSubset], prior: Map, site: str | None = None
) -> tuple[list[PoseCorrection], list[Alignment]]:
    """Align drives, which are in the frame of ``prior``, to its lines and to each other.

    Returns:
        The correction and the report of each drive. A correction within the detector's own error is zero.
    """
    drives = [build_submaps(subset) for subset in full_drives]
    positions_m = np.concatenate([drive.submaps.node_positions_m for drive in drives])
    elements = select_nearby_elements(prior.elements, positions_m, SUBMAP_RADIUS_M + SEARCH_MARGIN_M)
    point_positions_m, points = _extract_points(
        [element for element in elements if element.category in KNOWN_CATEGORIES]
    )
    tree = KDTree(point_positions_m)
    twins = [twin for drive in drives if (twin := _build_twin(drive, tree, points))]
    names = [subset.drive.name for subset in full_drives] + [f"prior {index}" for index in range(len(twins))]
    corrections, alignments = align_submaps([*drives, *twins], names, site or prior.site or "", fixed_count=len(twins))
    return corrections[: len(drives)], alignments[: len(drives)]


def select_nearby_elements(elements: Sequence[MapElement], positions_m: Floats, radius_m: float) -> list[MapElement]:
    """Return the elements whose bounding circle is within ``radius_m`` of any of (N, 2) ``positions_m``."""
    elements = list(elements)
    bounds_m = np.array(
        [(element.points[:, :2].min(axis=0), element.points[:, :2].max(axis=0)) for element in elements]
    )
    min_m, max_m = bounds_m.reshape(-1, 2, 2).swapaxes(0, 1)
    distances_m = KDTree(positions_m).query((min_m + max_m) / 2)[0] - np.hypot(*(max_m - min_m).T) / 2
    return [elements[index] for index in np.flatnonzero(distances_m <= radius_m)]


def _extract_points(elements: Sequence[MapElement]) -> tuple[Floats, Records]:
    """Return the (N, 2) site positions of points along ``elements``, and their submap points with x and y unset."""
    samples = MapSamples.from_elements(elements, KNOWN_CATEGORIES)
    rows = np.arange(0, len(samples.points_m), round(POINT_SPACING_M / SAMPLE_SPACING_M))
    positions_m = samples.points_m[rows, :2]
    category_ids = samples.category_ids[rows]
    duplicate_pairs = CategoryKDTree(positions_m, category_ids).query_pairs(DUPLICATE_DISTANCE_M)
    copy_counts = 1 + np.bincount(duplicate_pairs.ravel(), minlength=len(rows))
    scores = np.array([element.score for element in elements]).clip(0, 1)[samples.get_element_indices(rows)]
    points = np.zeros(len(rows), SUBMAP_POINT_DTYPE)
    points["z"] = samples.points_m[rows, 2]
    points["dx"] = samples.directions[rows].real
    points["dy"] = samples.directions[rows].imag
    points["category"] = category_ids
    points["weight"] = MAP_POINT_WEIGHT * CATEGORY_WEIGHTS[category_ids] * scores / copy_counts
    return positions_m, points


def _build_twin(drive: DriveSubmaps, tree: KDTree, points: Records) -> DriveSubmaps | None:
    """Return submaps of the map's ``points`` at the nodes of ``drive``, or ``None`` if none is in range."""
    neighbors = tree.query_ball_point(drive.submaps.node_positions_m, SUBMAP_RADIUS_M, return_sorted=True)
    nodes = np.flatnonzero([len(indices) > 0 for indices in neighbors])
    if not len(nodes):
        return None
    point_counts = [len(indices) for indices in neighbors[nodes]]
    point_indices = np.concatenate(neighbors[nodes])
    node_positions_m = drive.submaps.node_positions_m[nodes]
    submap_points = points.take(point_indices)
    offsets_m = tree.data[point_indices] - np.repeat(node_positions_m, point_counts, axis=0)
    submap_points["x"], submap_points["y"] = offsets_m.T
    submaps = Submaps(node_positions_m, compute_offsets(point_counts), submap_points)
    attributes = np.zeros(len(nodes), drive.node_attributes.dtype)
    for name in ("time_ns", "segment"):
        attributes[name] = drive.node_attributes[name][nodes]
    attributes["accuracy_m"] = MIN_STD_M
    nearest = tree.query(node_positions_m)[1]
    attributes["height_m"] = points["z"][nearest]
    return DriveSubmaps(submaps, attributes)
