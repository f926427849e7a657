"""The working representation of lane candidates and trajectories: vertices about a metre apart."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import cKDTree

from laneweave.geometry.complex_plane import Complexes, compute_directions, to_complex
from laneweave.geometry.jit import Records
from laneweave.lanes.resampling import resample_and_smooth
from laneweave.model.arrays import Floats, Ints, compute_offsets

STEP_M = 1.0
DEFAULT_HALF_WIDTH_M = 1.7
NO_LINE = -1
LEFT = 0
RIGHT = 1
OUTWARD_ROTATIONS = np.array([1j, -1j])
"""Indexed by side. Multiplying a direction of travel by one gives the normal towards that side."""
SIDE_SIGNS = np.array([1, -1])
"""Indexed by side: the sign of a lateral offset towards it."""
MIN_LANE_VERTICES = 4
MIN_PARALLEL_COSINE = np.cos(np.radians(25))

VERTEX = np.dtype(
    [
        ("position_m", np.complex128),  # In the site frame.
        ("z_m", np.float64),
        ("direction", np.complex128),
        ("half_widths_m", np.float64, 2),  # To the left and the right side.
        ("side_lines", np.int64, 2),  # Indices of the map elements that those sides follow, or NO_LINE.
        ("confidence", np.float64),  # That the lane exists and, once it is directed, that it has this direction.
    ]
)
_RAW_VERTEX = np.dtype((np.void, VERTEX.itemsize))
Vertices = Records
"""An (N,) array of ``VERTEX``."""
Centerline = Vertices
"""The vertices of one lane candidate or trajectory segment, in the direction of travel."""


def stack_xyz(positions_m: Complexes, z_m: Floats) -> Floats:
    """Return N complex positions and their heights as (N, 3) points."""
    return np.column_stack((positions_m.real, positions_m.imag, z_m))


def get_points_m(vertices: Vertices) -> Floats:
    """Return the (N, 3) points of ``vertices``."""
    return stack_xyz(vertices["position_m"], vertices["z_m"])


def build_centerline(points_m: Floats, smoothing_m: float) -> Centerline:
    """Resample and smooth an (N, 3) polyline, with fixed endpoints, and give it the default width."""
    points_m = resample_and_smooth(np.array(points_m, order="C"), STEP_M, smoothing_m)
    centerline = np.zeros(len(points_m), VERTEX)
    positions_m = to_complex(points_m)
    padded_m = np.concatenate((positions_m[:1], positions_m, positions_m[-1:]))
    centerline["position_m"] = positions_m
    centerline["z_m"] = points_m[:, 2]
    centerline["direction"] = compute_directions(padded_m[2:] - padded_m[:-2])
    centerline["half_widths_m"] = DEFAULT_HALF_WIDTH_M
    centerline["side_lines"] = NO_LINE
    centerline["confidence"] = 1.0
    return centerline


def reverse_centerline(centerline: Centerline) -> Centerline:
    """Return a copy that runs in the opposite direction, with its sides swapped."""
    result = centerline[::-1].copy()
    result["direction"] = -result["direction"]
    result["half_widths_m"] = result["half_widths_m"][:, ::-1]
    result["side_lines"] = result["side_lines"][:, ::-1]
    return result


def compute_side_positions_m(vertices: Vertices, side: int) -> Complexes:
    """Return the position of the lane's ``LEFT`` or ``RIGHT`` edge at each vertex."""
    normals = OUTWARD_ROTATIONS[side] * vertices["direction"]
    return vertices["position_m"] + normals * vertices["half_widths_m"][..., side]


def concatenate_centerlines(centerlines: Sequence[Centerline]) -> Vertices:
    """Return the vertices of all ``centerlines`` in one array, which is empty if there are none."""
    # As raw bytes, because NumPy would promote the fields of each structured array separately.
    return np.concatenate([part.view(_RAW_VERTEX) for part in (np.zeros(0, VERTEX), *centerlines)]).view(VERTEX)


def compute_vertex_offsets(centerlines: Sequence[Centerline]) -> Ints:
    """Return the (C + 1,) offsets of C centerlines in their concatenation."""
    return compute_offsets([len(centerline) for centerline in centerlines])


def compute_centerline_indices(centerlines: Sequence[Centerline]) -> Ints:
    """Return for each vertex of the concatenation the index of its centerline."""
    return np.repeat(np.arange(len(centerlines)), [len(centerline) for centerline in centerlines])


def collect_endpoints(centerlines: Sequence[Centerline]) -> Vertices:
    """Return the endpoints, pointing outwards. Row 2i is the start of centerline i, and row 2i + 1 its end."""
    offsets = compute_vertex_offsets(centerlines)
    endpoints = concatenate_centerlines(centerlines)[np.column_stack((offsets[:-1], offsets[1:] - 1)).ravel()]
    endpoints[::2] = reverse_centerline(endpoints[::2])[::-1]
    return endpoints


def compute_relative_positions_m(origins: Vertices, targets: Vertices) -> Complexes:
    """Return the longitudinal (real) and leftward (imaginary) offset of each target from its origin."""
    return (targets["position_m"] - origins["position_m"]) / origins["direction"]


def split_by_centerline(values: Records, centerlines: Sequence[Centerline]) -> list[Records]:
    """Split an array with one row per concatenated vertex into one view per centerline."""
    return np.split(values, compute_vertex_offsets(centerlines)[1:])[:-1]


def build_vertex_tree(vertices: Vertices) -> cKDTree:
    """Return a KD-tree over the 3D positions of ``vertices``."""
    return cKDTree(get_points_m(vertices))
