"""Heuristics that detect poses in the wrong unit or order, which would give a plausible but wrong map."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model import Drive
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.runtime.errors import InputError

GNSS_HINT = "Give GNSS poses as 'lat', 'lon' and optionally 'heading', in degrees clockwise from true north"
YAW_IN_FIX_MESSAGE = (
    "the pose has a latitude and a yaw, whose convention is unknown. Give 'heading' in degrees clockwise from true "
    "north, or remove the yaw to estimate the heading from the motion"
)
MAX_SLIP_SINE = 0.35
"""The limit of the median sine of the angle between a vehicle's heading and its course: about 20 degrees."""

_FULL_TURN_RAD = 2 * np.pi + 0.01
_MIN_TILT_COSINE = 0.707
_METRES_PER_DEGREE = 111_000.0


def group_rows_by_drive(
    mask: Bools, drive_keys: Sequence[Hashable], timestamps_ns: Sequence[int | None]
) -> list[list[int]]:
    """Return the indices of the rows in ``mask``, as one chronological list per drive."""
    rows_by_drive = defaultdict(list)
    for row in np.flatnonzero(mask).tolist():
        rows_by_drive[drive_keys[row]].append(row)
    return [sorted(rows, key=lambda row: timestamps_ns[row] or 0) for rows in rows_by_drive.values()]


def check_yaws_are_radians(
    xyz_yaw: Floats, drive_keys: Sequence[Hashable], timestamps_ns: Sequence[int | None], locate: LocationFormatter
) -> None:
    """Reject (N, 4) rows whose yaws fit the trajectory as degrees, and not as radians."""
    xy_m = xyz_yaw[:, :2]
    yaws = xyz_yaw[:, 3]
    for rows in group_rows_by_drive(np.isfinite(xyz_yaw).all(axis=1), drive_keys, timestamps_ns):
        if _are_yaws_in_degrees(xy_m[rows], yaws[rows]):
            row = rows[int(np.abs(yaws[rows]).argmax())]
            raise InputError(
                f"{locate(row)}: the yaw {yaws[row]:g} looks like degrees. "
                "Give yaws in radians, anticlockwise from the x axis"
            )


def _are_yaws_in_degrees(xy_m: Floats, yaws: Floats) -> bool:
    max_yaw = np.abs(yaws).max()
    exceeds_four_turns = max_yaw > 4 * _FULL_TURN_RAD
    with np.errstate(all="ignore"):
        steps_m = np.diff(xy_m, axis=0)
        is_moving = np.hypot(*steps_m.T) > 0.2
    if not is_moving.any():
        return bool(exceeds_four_turns)
    courses_rad = np.arctan2(steps_m[is_moving, 1], steps_m[is_moving, 0])
    moving_yaws = yaws[1:][is_moving]
    # The sine of the slip angle is the lateral fraction of the motion, which is also 0 when driving in reverse.
    slip_if_radians = np.abs(np.sin(moving_yaws - courses_rad)).mean()
    slip_if_degrees = np.abs(np.sin(moving_yaws * (np.pi / 180) - courses_rad)).mean()
    if max_yaw <= _FULL_TURN_RAD:
        # As degrees, any small yaw fits a path along the x axis, so these must also explain its angle to that axis.
        return bool(slip_if_radians > 0.03 and slip_if_degrees < np.radians(np.abs(moving_yaws)).mean() / 4)
    return bool(slip_if_radians > 2 * slip_if_degrees + 0.02 or (slip_if_radians > 0.4 and exceeds_four_turns))


def check_headings(poses: Floats) -> None:
    """Reject one drive's chronological GNSS poses if their headings disagree with the direction of travel."""
    # One pose per 5 m of travel.
    samples = poses[np.unique(compute_arc_lengths_m(poses[:, :2, 3]) // 5, return_index=True)[1]]
    steps_m = np.diff(to_complex(samples[:, :2, 3]))
    forward_axes = to_complex(samples[:, :2, 0])
    slip_angles_rad = np.angle(steps_m) - np.angle(forward_axes[1:] + forward_axes[:-1])
    slip_sines = np.abs(np.sin(slip_angles_rad))[(abs(steps_m) > 3) & (abs(steps_m) < 50)]
    if len(slip_sines) >= 3 and np.median(slip_sines) > MAX_SLIP_SINE:
        slip_deg, max_slip_deg = np.degrees(np.arcsin([np.median(slip_sines), MAX_SLIP_SINE]))
        raise InputError(
            f"the vehicle moves sideways to its headings, by a median of {slip_deg:.0f} degrees where the limit is "
            f"{max_slip_deg:.0f}. Check whether latitude and longitude are swapped. {GNSS_HINT}"
        )


def check_upright(drive: Drive) -> None:
    """Reject a drive in which over a quarter of the frames are tilted by over 45 degrees."""
    tilted_count = np.count_nonzero(drive.site_from_ego[:, 2, 2] < _MIN_TILT_COSINE)
    if 4 * tilted_count > len(drive):
        raise InputError(
            f"the poses of drive {drive.name!r} put the vehicle on its side or roof: {tilted_count:,} of "
            f"{len(drive):,} are tilted by over 45 degrees. Check the quaternions' order (w, x, y, z, but x, y, z, w "
            "in TUM files), and that z points up in both the vehicle's and the site's frame"
        )


def check_positions_are_metres(drive: Drive) -> None:
    """Reject a drive whose x and y look like degrees: they barely change although the vehicle evidently moves."""
    xy = drive.site_from_ego[:, :2, 3]
    if np.abs(xy).max() > 360:
        return
    extent = np.ptp(xy, axis=0).max()
    if not 0 < extent < 0.5:
        return
    order = np.arange(len(drive)) if drive.timestamps_ns is None else np.argsort(drive.timestamps_ns, kind="stable")
    steps = np.diff(xy[order], axis=0)
    step_lengths = np.hypot(*steps.T)
    if np.median(step_lengths) > 0.002 or step_lengths.sum() * _METRES_PER_DEGREE < 3:
        return
    # Lag-1 autocorrelation of the steps: near 1 along a trajectory, negative for the jitter of a stationary vehicle.
    autocorrelation = (steps[1:] * steps[:-1]).sum() / max((step_lengths[1:] * step_lengths[:-1]).sum(), 1e-30)
    # Along a straight road the detections do not change, so the trajectory is the only evidence there.
    is_trajectory = (
        autocorrelation > 0.9 and len(steps) > 3 and np.hypot(*xy[0]) > 20 and _is_moving_along_heading(drive, order)
    )
    if is_trajectory or (autocorrelation >= 0 and _has_changing_detections(drive, order)):
        raise InputError(
            f"drive {drive.name!r} moves, but its positions stay within {extent:.2g} of ({xy[0, 0]:.5f}, "
            f"{xy[0, 1]:.5f}): x and y look like degrees of latitude and longitude, expected metres. {GNSS_HINT}"
        )


def _is_moving_along_heading(drive: Drive, order: Ints) -> bool:
    """Return whether the steps, read as degrees in either axis order, point forwards and average over 0.5 m."""
    poses = drive.site_from_ego[order]
    steps_m = np.diff(poses[:, :2, 3], axis=0) * _METRES_PER_DEGREE
    longitudinal_m = max((steps * poses[1:, :2, 0]).sum() for steps in (steps_m, steps_m[:, ::-1]))
    return bool(longitudinal_m > max(0.9 * np.hypot(*steps_m.T).sum(), 0.5 * len(steps_m)))


def _has_changing_detections(drive: Drive, order: Ints) -> bool:
    """Return whether over 30 % of the confident points move by over 1 m in the ego frame within half of the drive."""
    import shapely

    lines = drive.lines
    sampled_points_m = []
    sampled_lines = []
    for frame in order[np.unique(np.linspace(0, len(order) - 1, 8).astype(int))]:
        line_ids = np.flatnonzero(lines.frame_ids == frame)
        if len(line_ids):
            scores = lines.scores[line_ids]
            confident = lines.take(line_ids[scores >= 0.6 * scores.max()][:100])
            point_line_ids = np.repeat(np.arange(len(confident)), np.diff(confident.offsets))
            sampled_points_m.append(confident.points_m[:: 1 + len(point_line_ids) // 500, :2])
            sampled_lines.append(shapely.linestrings(confident.points_m, indices=point_line_ids))
    min_lag = max(len(sampled_lines) // 2, 1)
    changed_fractions = [
        np.mean(shapely.distance(shapely.points(points_m), shapely.multilinestrings(later_lines)) > 1.0)
        for index, points_m in enumerate(sampled_points_m)
        for later_lines in sampled_lines[index + min_lag :]
    ]
    return bool(changed_fractions) and bool(np.median(changed_fractions) > 0.3)
