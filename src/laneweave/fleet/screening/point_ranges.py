"""Faults that the range of a drive's points shows, whether or not the vehicle moves."""

import numpy as np

from laneweave.geometry.complex_plane import to_complex
from laneweave.model import Drive
from laneweave.model.drop_reasons import DropReason
from laneweave.model.lines import MAX_RANGE_M

SITE_FRAME_CAUSE = "the points are already in the site's frame: transform them by the inverse of each frame's pose"

_MIN_LINES = 30
_MAX_NORMALIZED_COORDINATE = 1.25
_MIN_SITE_RANGE_M = 100.0
_MAX_SAMPLED_POINTS = 2000


def find_range_fault(drive: Drive) -> str | None:
    """Return the evidence, likely cause and remedy if the points cannot be metres in the ego frame."""
    lines = drive.lines
    distant_count = drive.dropped.get(DropReason.OUT_OF_RANGE_LINES, 0)
    if distant_count >= max(len(lines), _MIN_LINES):
        return _describe_distant_points(drive, distant_count)
    if len(lines) < _MIN_LINES:
        return None
    if max(lines.points_m.max(), -lines.points_m.min()) <= _MAX_NORMALIZED_COORDINATE:
        return (
            f"every coordinate of its points is within {np.abs(lines.points_m).max():.2f} of 0. "
            "Likely cause: the points are normalised: scale and shift them to metres in the detector's window"
        )
    if lines.points_m.shape[1] == 3:
        x_std_m, y_std_m, z_std_m = lines.points_m[:: 1 + len(lines.points_m) // _MAX_SAMPLED_POINTS].std(axis=0)
        if z_std_m > max(3 * y_std_m, x_std_m / 2, 3.0):
            return (
                f"its points have a standard deviation of {z_std_m:.0f} m in z but {y_std_m:.1f} m in y. Likely cause: "
                "the points are in camera axes (x right, y down, z forward): replace each [x, y, z] with [z, -x, -y]"
            )
    first_points_m = to_complex(lines.points_m[lines.offsets[:-1]])
    ranges_m = abs(first_points_m)
    site_ranges_m = abs(first_points_m - to_complex(drive.site_from_ego[:, :2, 3])[lines.frame_ids])
    if 3 * np.count_nonzero((ranges_m > _MIN_SITE_RANGE_M) & (site_ranges_m < 0.4 * ranges_m)) > len(lines):
        return f"its points lie around the poses' positions, not around the origin. Likely cause: {SITE_FRAME_CAUSE}"
    return None


def _describe_distant_points(drive: Drive, distant_count: int) -> str:
    """Name the possible causes. ``Drive`` has dropped the points, so only the poses can exclude one."""
    causes = ["the points are in centimetres or millimetres: convert them to metres"]
    if np.abs(drive.site_from_ego[:, :2, 3]).max() > 0.8 * MAX_RANGE_M:
        causes.append(SITE_FRAME_CAUSE)
    return (
        f"{distant_count:,} of its {distant_count + len(drive.lines):,} lines have a point over {MAX_RANGE_M:.0f} m "
        f"from the vehicle. Likely cause: {'. Or '.join(causes)}"
    )
