"""Extract the contents of a map in a form that tests can compare."""

from dataclasses import fields
from typing import NamedTuple

import numpy as np

READABLE_FORMATS = ["json", "geojson", "parquet", "gpkg", "osm"]


class MapFields(NamedTuple):
    """Everything but the coordinates."""

    site: object
    reference: object
    elements: list
    lanes: list
    sides: list


def extract_fields(map_):
    """A lane's id is left out, because GIS formats number the lanes that have none."""
    sides = [side for lane in map_.lanes for side in (lane.left, lane.right)]
    return MapFields(
        map_.site,
        map_.reference,
        [_extract_values(element, ("points",)) for element in map_.elements],
        [_extract_values(lane, ("centerline_m", "left", "right", "id")) for lane in map_.lanes],
        [_extract_values(side, ("points_m",)) for side in sides],
    )


def _extract_values(record, excluded_names):
    return {field.name: getattr(record, field.name) for field in fields(record) if field.name not in excluded_names}


def flatten_points_m(map_):
    """Return all coordinates as one vector. A crossing's are sorted, because a round trip may reverse its ring."""
    lines_m = [np.sort(e.points, axis=0) if e.category == "ped_crossing" else e.points for e in map_.elements]
    lines_m += [side.points_m for lane in map_.lanes for side in (lane.left, lane.right)]
    return np.concatenate([[], *(line_m.ravel() for line_m in lines_m)])
