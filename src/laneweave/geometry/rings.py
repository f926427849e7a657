"""Removal of self-intersections from a ring."""

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats


@compile_kernel
def untangle_ring(points_m: Floats) -> None:
    """Reorder an (N, 3) ring in place until no two edges cross. Its last point repeats the first.

    Each 2-opt move reverses the part between two crossing edges. That shortens the ring, so the loop terminates.
    """
    edge_count = len(points_m) - 1
    has_changed = True
    while has_changed:
        has_changed = False
        for i in range(edge_count):
            for j in range(i + 2, edge_count):
                if _separates_endpoints(points_m, i, j) and _separates_endpoints(points_m, j, i):
                    for k in range((j - i) // 2):
                        for axis in range(3):
                            value_m = points_m[i + 1 + k, axis]
                            points_m[i + 1 + k, axis] = points_m[j - k, axis]
                            points_m[j - k, axis] = value_m
                    has_changed = True


@inline_kernel
def _separates_endpoints(points_m: Floats, edge: int, other_edge: int) -> bool:
    """Return whether the endpoints of ``other_edge`` lie strictly on opposite sides of the line through ``edge``."""
    x_m = points_m[edge, 0]
    y_m = points_m[edge, 1]
    dx_m = points_m[edge + 1, 0] - x_m
    dy_m = points_m[edge + 1, 1] - y_m
    first_m2 = dx_m * (points_m[other_edge, 1] - y_m) - dy_m * (points_m[other_edge, 0] - x_m)
    second_m2 = dx_m * (points_m[other_edge + 1, 1] - y_m) - dy_m * (points_m[other_edge + 1, 0] - x_m)
    return min(first_m2, second_m2) < -1e-7 and max(first_m2, second_m2) > 1e-7
