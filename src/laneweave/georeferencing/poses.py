"""Conversion between GNSS fixes and planar poses, and reprojection of drives that have GNSS poses.

A fix is a row of longitude, latitude, height in metres, and heading in degrees clockwise from true north.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from laneweave.georeferencing.projection import (
    HEADING_STEP_M,
    create_wgs84_geod,
    from_degrees,
    project_headings,
    to_degrees,
)
from laneweave.model import Drive, Reference
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses, compute_yaws_rad
from laneweave.runtime.errors import InputError


def convert_fixes_to_poses(fixes: Floats, reference: Reference) -> Floats:
    """Return (N, 4, 4) planar poses in ``reference`` for (N, 4) fixes. The yaws account for grid convergence."""
    x_m, y_m, z_m = from_degrees(fixes[:, :3], reference).T
    steps_m = project_headings(fixes[:, :2], fixes[:, 3], reference)
    return build_planar_poses(x_m, y_m, np.arctan2(steps_m[:, 1], steps_m[:, 0]), z_m)


def convert_poses_to_fixes(site_from_ego: Floats, reference: Reference) -> Floats:
    """Invert ``convert_fixes_to_poses``."""
    positions_m = site_from_ego[:, :3, 3]
    yaws_rad = compute_yaws_rad(site_from_ego)
    steps_m = HEADING_STEP_M * np.column_stack((np.cos(yaws_rad), np.sin(yaws_rad)))
    positions_deg = to_degrees(positions_m, reference)
    ends_deg = to_degrees(positions_m[:, :2] + steps_m, reference)
    headings_deg, _, _ = create_wgs84_geod().inv(*positions_deg[:, :2].T.tolist(), *ends_deg.T.tolist())
    return np.column_stack((positions_deg, np.mod(headings_deg, 360)))


def reproject_poses(site_from_ego: Floats, source: Reference, target: Reference) -> Floats:
    """Reproject (N, 4, 4) planar poses from ``source`` to ``target``."""
    if source == target:
        return site_from_ego
    return convert_fixes_to_poses(convert_poses_to_fixes(site_from_ego, source), target)


def reproject_drive(drive: Drive, reference: Reference | None) -> Drive:
    """Return ``drive`` in the frame ``reference``. A drive without GNSS poses is assumed to be in it already."""
    if reference is None or drive.reference is None or drive.reference == reference:
        return drive
    return replace(
        drive, site_from_ego=reproject_poses(drive.site_from_ego, drive.reference, reference), reference=reference
    )


def find_common_reference(drives: Iterable[Drive]) -> Reference | None:
    """Return the reference that all ``drives`` share, or ``None`` if they have no GNSS poses."""
    names_by_reference = {drive.reference: drive.name for drive in drives}
    if len(names_by_reference) > 1:
        first_name, second_name, *_ = names_by_reference.values()
        raise InputError(
            f"the drives {first_name!r} and {second_name!r} may not share a frame, because only one has GNSS poses or "
            "they lie far apart: set crs (--crs) or origin (--origin) to their common frame, or merge them separately"
        )
    return next(iter(names_by_reference), None)
