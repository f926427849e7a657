"""Autoware's projector file, which all Lanelet2 maps of one directory share."""

import re
from pathlib import Path

import numpy as np

from laneweave.formats.maps.header import DEGREE_DECIMALS, METADATA_KEY, ExportHeader
from laneweave.formats.parsing.file_errors import translate_read_errors
from laneweave.georeferencing.projection import from_degrees, to_degrees
from laneweave.model import Reference
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError
from laneweave.runtime.overwrite import HEAD_BYTES, read_existing_head

PROJECTOR_FILE_NAME = "map_projector_info.yaml"
PROJECTOR_SIGNATURE = "# Written by laneweave."
MAX_ORIGIN_DISTANCE_M = 50_000.0
ORIGIN_GRID_M = 1000.0
ORIGIN_TOLERANCE_M = 0.01


def check_projector_file(path: Path) -> None:
    """Raise ``InputError`` if the projector file beside the map ``path`` is not laneweave's."""
    projector_path = path.with_name(PROJECTOR_FILE_NAME)
    head = read_existing_head(projector_path)
    if head and not head.startswith(PROJECTOR_SIGNATURE.encode()):
        raise InputError(f"{projector_path} belongs to another map and would be overwritten: choose another directory")


def find_shared_origin_m(path: Path, reference: Reference) -> Floats | None:
    """Return the (2,) site coordinates of the projector's origin, if another map beside ``path`` depends on it.

    Raises:
        InputError: If no map in the frame ``reference`` can have that origin.
    """
    text = read_existing_head(path.with_name(PROJECTOR_FILE_NAME)).decode(errors="replace")
    if not text or (other_path := find_other_export(path)) is None:
        return None
    try:
        fields = dict(re.findall(r"(\w+): (\S+)", text))
        origin_m = from_degrees(np.array([[float(fields["longitude"]), float(fields["latitude"])]]), reference)[0]
    except KeyError, ValueError, InputError:
        raise build_conflict_error(path, other_path) from None
    grid_point_m = (origin_m / ORIGIN_GRID_M).round() * ORIGIN_GRID_M
    if (
        fields.get("projector_type") != "LocalCartesianUTM"
        or np.abs(origin_m - grid_point_m).max() > ORIGIN_TOLERANCE_M
    ):
        raise build_conflict_error(path, other_path)
    return grid_point_m


def format_projector_info(path: Path, node_points_m: Floats, header: ExportHeader) -> str:
    """Return the YAML of the projector file for the map ``path``. Raise ``InputError`` if another map needs another.

    Autoware stores points as float32. The projector's origin is therefore the site's origin only if the map is close
    to it, and otherwise, as in UTM, a round point near the map.
    """
    assert header.reference is not None, "write_map rejects a map with no reference"
    median_m = np.median(node_points_m[:, :2], axis=0) if len(node_points_m) else np.zeros(2)
    is_far = np.abs(median_m).max() > MAX_ORIGIN_DISTANCE_M
    origin_m = (median_m / ORIGIN_GRID_M).round() * ORIGIN_GRID_M * is_far
    shared_origin_m = find_shared_origin_m(path, header.reference)
    if shared_origin_m is not None:
        if np.abs(shared_origin_m - origin_m).max() > MAX_ORIGIN_DISTANCE_M * is_far:
            raise build_conflict_error(path, find_other_export(path))
        origin_m = shared_origin_m
    longitude, latitude = to_degrees(origin_m[None], header.reference)[0]
    return (
        f"{PROJECTOR_SIGNATURE}\nprojector_type: LocalCartesianUTM\nvertical_datum: WGS84\nmap_origin:\n"
        f"  latitude: {latitude:.{DEGREE_DECIMALS}f}\n  longitude: {longitude:.{DEGREE_DECIMALS}f}\n  altitude: 0.0\n"
    )


def find_other_export(path: Path) -> Path | None:
    """Return another map in the directory that has laneweave's tags, also after an editor has saved it."""
    for other_path in sorted(path.parent.glob("*.osm", case_sensitive=False)):
        if other_path.is_file() and not (path.exists() and other_path.samefile(path)):
            with translate_read_errors(other_path, "Lanelet2 file"), other_path.open("rb") as file:
                if METADATA_KEY.encode() in file.read(HEAD_BYTES):
                    return other_path
    return None


def build_conflict_error(path: Path, other_path: Path | None) -> InputError:
    """Return the error for a map ``path`` whose origin differs from that of ``other_path``."""
    return InputError(
        f"{path.with_name(PROJECTOR_FILE_NAME)} holds the origin of {other_path}, and {path.name} needs another one: "
        "choose another directory for out (-o), or move that map"
    )
