"""Georeferencing and reprojection of maps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from laneweave.georeferencing.poses import find_common_reference
from laneweave.georeferencing.projection import Origin, from_degrees, get_site_crs, parse_reference, to_degrees
from laneweave.model import Drive, Map, Reference
from laneweave.model.arrays import Floats, compute_offsets
from laneweave.runtime.errors import InputError

# Coordinates below this may be relative to a local origin instead of being eastings and northings.
MAX_LOCAL_COORDINATE_M = 100_000.0


def georeference(
    map_: Map, *, crs: str | None = None, origin: Origin | None = None, drives: Iterable[Drive] = ()
) -> Map:
    """Return the map with a ``reference`` that locates its frame on the Earth. No point changes.

    Args:
        crs: The projected system, in metres, whose easting and northing the map's x and y are.
        origin: The latitude and longitude of x = y = 0. Without ``crs``, x points east and y north. With ``crs``,
            x and y are measured from there along that system's axes.
        drives: The drives that the map was merged from. If they have GNSS poses, their frame is the map's.
    """
    reference = parse_reference(crs, origin)
    if reference is None:
        # At a known site, poses in metres are in the same frame as the projected GNSS poses.
        drive_reference = find_common_reference(drive for drive in drives if drive.reference or not map_.reference)
        return replace(map_, reference=drive_reference or map_.reference)
    for drive in drives:
        if drive.reference not in (None, reference):
            raise InputError(
                f"the drive {drive.name!r} was read into another frame than crs={crs!r}, origin={origin!r}: "
                "pass the same crs and origin to read_drives"
            )
    if origin is None and map_.elements:
        _check_area_of_use(map_.elements[0].points[:1], reference)
    return replace(map_, reference=reference)


def _check_area_of_use(point_m: Floats, reference: Reference) -> None:
    """Raise ``InputError`` if a (1, 2) or (1, 3) point looks like a local coordinate and not one of ``reference``."""
    area = get_site_crs(reference).area_of_use
    if not (area and np.abs(point_m[0, :2]).max() < MAX_LOCAL_COORDINATE_M):
        return
    longitude, latitude = to_degrees(point_m, reference)[0, :2]
    if not (area.south <= latitude <= area.north and (longitude - area.west) % 360 <= (area.east - area.west) % 360):
        raise InputError(
            f"in {reference.crs[:80]} the map would lie at latitude {latitude:.2f}, longitude {longitude:.2f}, outside "
            "that system's area of use. If x and y are relative to a local origin, set origin (--origin) to its LAT,LON"
        )


def reproject(map_: Map, reference: Reference | None) -> Map:
    """Return the map in another frame, such as ``other.reference``.

    If either reference is ``None``, the frames are assumed to be the same and the map is returned unchanged.
    """
    source = map_.reference
    if source is None or reference is None or source == reference:
        return map_
    map_ = transform_map(map_, lambda points_m: from_degrees(to_degrees(points_m, source), reference))
    return replace(map_, reference=reference)


def transform_map(map_: Map, transform: Callable[[Floats], Floats]) -> Map:
    """Apply ``transform``, a function of (N, 2) points, to a map's elements, lanes, history and region."""
    # Deferred, because every merge imports this module and does not need Shapely.
    import shapely

    from laneweave.geometry.clipping import parse_region

    lines = [element.points for element in map_.elements]
    lines += [line for lane in map_.lanes for line in (lane.centerline_m, lane.left.points_m, lane.right.points_m)]
    lines += [revision.positions_m for revision in map_.history.revisions] if map_.history else []
    # Consumed below in the order of ``lines``.
    new_lines = iter(transform_lines(lines, transform))
    elements = [replace(element, points=next(new_lines)) for element in map_.elements]
    lanes = [
        replace(
            lane,
            centerline_m=next(new_lines),
            left=replace(lane.left, points_m=next(new_lines)),
            right=replace(lane.right, points_m=next(new_lines)),
        )
        for lane in map_.lanes
    ]
    history = map_.history
    if history:
        revisions = [replace(revision, positions_m=next(new_lines)) for revision in history.revisions]
        history = replace(history, revisions=revisions)
    region = parse_region(map_)
    region_wkt = None if region is None else shapely.transform(region, transform).wkt
    return replace(map_, elements=elements, lanes=lanes, history=history, region_wkt=region_wkt)


def transform_lines(lines: Sequence[Floats], transform: Callable[[Floats], Floats]) -> list[Floats]:
    """Apply ``transform``, a function of (N, 2) points, to all ``lines`` in one call. Heights are unchanged."""
    xy = transform(np.concatenate([np.empty((0, 2)), *(line[:, :2] for line in lines)]))
    bounds = pairwise(compute_offsets([len(line) for line in lines]).tolist())
    return [np.hstack((xy[start:end], line[:, 2:])) for (start, end), line in zip(bounds, lines, strict=True)]
