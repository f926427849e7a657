"""Poses from the tracks of a GPX 1.0 or 1.1 file."""

from itertools import pairwise
from pathlib import Path

import gpxpy
from gpxpy.gpx import GPX, GPXException, GPXTrackPoint

from laneweave.formats.parsing.file_errors import create_locator, prefix_errors
from laneweave.formats.parsing.limits import GPX_BYTES
from laneweave.formats.parsing.pose_table import PoseTable
from laneweave.formats.parsing.time_columns import convert_datetime_to_ns
from laneweave.formats.poses.tracks import TrackPoint, build_track_table
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError


def read_gpx(path: Path, content: bytes) -> PoseTable:
    """Read all tracks and segments as one vehicle's. Routes and waypoints are not recordings, and are ignored."""
    GPX_BYTES.check_count(len(content), path)
    points: list[TrackPoint] = []
    point_numbers = []
    time_ranges_ns = []
    point_count = 0
    with prefix_errors(str(path)):
        for track in _parse_gpx(content).tracks:
            first_index = len(points)
            for point in track.walk(only_points=True):
                point_count += 1
                if point.time is not None:
                    points.append(_convert_point(point, convert_datetime_to_ns(point.time)))
                    point_numbers.append(point_count)
            if times_ns := [point.timestamp_ns for point in points[first_index:]]:
                time_ranges_ns.append((min(times_ns), max(times_ns)))
        if not points:
            raise InputError("no track point (<trkpt>) has a <time> in ISO 8601: export the recorded track with times")
        if any(start_ns < end_ns for (_, end_ns), (start_ns, _) in pairwise(sorted(set(time_ranges_ns)))):
            raise InputError("two tracks (<trk>) overlap in time, expected one vehicle: save each to its own file")
    dropped: dict[str, int] = {DropReason.TRACK_POINTS_WITHOUT_TIME: point_count - len(points)}
    return build_track_table(path, points, create_locator(f"{path}, track point", point_numbers), dropped)


def _parse_gpx(content: bytes) -> GPX:
    # Entities can expand without bound or refer to other files, and GPX has no use for them.
    if b"<!ENTITY" in content:
        raise InputError("the GPX file declares an XML entity, which is not supported: remove its <!DOCTYPE>")
    try:
        # Only numbers and times are used, so names in another encoding do not matter.
        return gpxpy.parse(content.decode(errors="replace").lstrip())
    except (GPXException, ValueError, OverflowError) as error:
        raise InputError(f"invalid or truncated GPX: {str(error)[:200]}") from None


def _convert_point(point: GPXTrackPoint, timestamp_ns: int) -> TrackPoint:
    if point.type_of_gpx_fix == "none":
        return TrackPoint(timestamp_ns, None, None, None)
    return TrackPoint(timestamp_ns, point.longitude, point.latitude, point.elevation)
