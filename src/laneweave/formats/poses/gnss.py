"""Poses from GNSS fixes: longitude, latitude, height and heading.

Readers project fixes into a UTM zone at once, so that they can be interpolated like other poses, and record the zone's
EPSG code. A drive is reprojected into its site's frame once its site is known.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.se3 import create_missing_poses, has_pose
from laneweave.formats.poses.motion import estimate_yaws_rad
from laneweave.formats.poses.validation import check_headings, group_rows_by_drive
from laneweave.georeferencing.poses import convert_fixes_to_poses, reproject_poses
from laneweave.georeferencing.projection import build_utm_reference, compute_utm_code, from_degrees
from laneweave.model import Reference
from laneweave.model.arrays import Floats, Ints
from laneweave.model.pose import build_planar_poses
from laneweave.model.reference import KNOWN_SITES
from laneweave.runtime.errors import InputError

_TYPICAL_SPEED_M_S = 10.0


def project_fixes(
    fixes: Floats, drive_keys: Sequence[Hashable], timestamps_ns: Sequence[int | None], locate: LocationFormatter
) -> tuple[Floats, Ints]:
    """Project each drive's fixes into the UTM zone of its first fix.

    Args:
        fixes: (N, 4) longitude, latitude, height in metres, and heading in degrees clockwise from true north. If
            all headings of a drive are NaN, they are estimated from its motion.

    Returns:
        (N, 4, 4) poses and the (N,) EPSG codes of their zones. A row with NaN gives a missing pose and the code 0. So
        does latitude and longitude 0, which receivers report without a fix, and a drive without headings that
        never moves.
    """
    longitudes, latitudes, _, headings = fixes.T
    has_fix = np.isfinite(fixes[:, :3]).all(axis=1) & ((longitudes != 0) | (latitudes != 0))
    is_out_of_range = has_fix & ((np.abs(longitudes) > 360) | (np.abs(latitudes) > 90) | (np.abs(headings) > 360))
    if is_out_of_range.any():
        row = int(is_out_of_range.argmax())
        raise InputError(
            f"{locate(row)}: the latitude {latitudes[row]:g}, longitude {longitudes[row]:g} or heading "
            f"{headings[row]:g} is out of range. Expected decimal degrees within ±90, ±360 and ±360"
        )
    poses = create_missing_poses(len(fixes))
    utm_codes = np.zeros(len(fixes), dtype=np.int64)
    for rows in group_rows_by_drive(has_fix, drive_keys, timestamps_ns):
        utm_code = compute_utm_code(longitudes[rows[0]], latitudes[rows[0]])
        reference = build_utm_reference(utm_code)
        try:
            if rows_with_heading := np.compress(np.isfinite(headings[rows]), rows).tolist():
                poses[rows_with_heading] = convert_fixes_to_poses(fixes[rows_with_heading], reference)
                check_headings(poses[rows_with_heading])
            else:
                positions_m = from_degrees(fixes[rows, :3], reference)
                poses[rows] = _build_poses_from_motion(positions_m, [timestamps_ns[row] for row in rows])
        except InputError as error:
            raise InputError(f"{locate(rows[0])}: {error}") from None
        utm_codes[rows] = utm_code * has_pose(poses[rows])
    return poses, utm_codes


def _build_poses_from_motion(positions_m: Floats, timestamps_ns: Sequence[int | None]) -> Floats:
    """Return poses for (N, 3) chronological positions. If only some have a timestamp, the others get no pose."""
    poses = create_missing_poses(len(positions_m))
    known_ns = [timestamp_ns for timestamp_ns in timestamps_ns if timestamp_ns is not None]
    if known_ns:
        rows = np.flatnonzero([timestamp_ns is not None for timestamp_ns in timestamps_ns])
        times_s = np.array([(timestamp_ns - known_ns[0]) / 1e9 for timestamp_ns in known_ns])
    else:
        rows = np.arange(len(positions_m))
        times_s = rows * _estimate_interval_s(positions_m[:, :2])
    yaws_rad = estimate_yaws_rad(times_s, positions_m[rows, :2])
    if yaws_rad is not None:
        x_m, y_m, z_m = positions_m[rows].T
        poses[rows] = build_planar_poses(x_m, y_m, yaws_rad, z_m)
    return poses


def _estimate_interval_s(xy_m: Floats) -> float:
    """Return the interval at which the longer steps of a track without timestamps have a typical speed."""
    steps_m = np.diff(xy_m, axis=0)
    lengths_m = np.hypot(*steps_m.T)
    if (steps_m[1:] * steps_m[:-1]).sum() < 0:
        raise InputError(
            "the fixes have neither headings nor timestamps, and do not form a path in the order of the file: "
            "add 'timestamp_ns'"
        )
    return float(np.quantile(lengths_m[lengths_m > 0], 0.9)) / _TYPICAL_SPEED_M_S if lengths_m.any() else 1.0


class SiteProjector:
    """Reprojects GNSS poses to their site's frame: ``reference``, else a known site's, else the first drive's zone."""

    def __init__(self, reference: Reference | None) -> None:
        self._reference = reference
        self._utm_codes_by_site: dict[str | None, list[int]] = defaultdict(list)

    def reproject_to_site(self, site: str | None, poses: Floats, utm_codes: Ints) -> Reference | None:
        """Reproject one drive's ``poses`` in place. Return the site's frame, or ``None`` if no pose is from GNSS."""
        if not utm_codes.any():
            return None
        target = self._reference or KNOWN_SITES.get(site or "")
        if target is None and not utm_codes.all():
            raise InputError(
                "a drive has both GNSS poses and poses in metres: "
                "set crs (--crs) or origin (--origin) to the frame of the poses in metres"
            )
        target = target or self._select_zone(site, int(utm_codes[0]))
        for utm_code in np.unique(utm_codes[utm_codes > 0]).tolist():
            in_zone = utm_codes == utm_code
            poses[in_zone] = reproject_poses(poses[in_zone], build_utm_reference(utm_code), target)
        return target

    def _select_zone(self, site: str | None, utm_code: int) -> Reference:
        """Return the site's first zone that equals or adjoins ``utm_code``, across a meridian or the equator."""
        site_codes = self._utm_codes_by_site[site]
        site_codes.append(utm_code)
        # The last two digits of a code are the zone number, from 1 to 60.
        return build_utm_reference(
            next(code for code in site_codes if (code % 100 - utm_code % 100) % 60 in (0, 1, 59))
        )
