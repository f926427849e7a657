"""The findings of ``validate`` as a CSV table, as JSON in the site frame, or as GeoJSON."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import msgspec
import numpy as np

from laneweave.formats.corrections import escape_formula
from laneweave.georeferencing.maps import transform_lines
from laneweave.georeferencing.projection import to_degrees
from laneweave.model import Reference
from laneweave.model.arrays import Floats
from laneweave.model.review import COVERAGE_CELL_M, Validation
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import write_atomically
from laneweave.runtime.overwrite import check_signature

COLUMNS = ("rank", "severity", "kind", "category", "element_id", "lane_id", "x_m", "y_m", "lat", "lon", "message")
_GEOJSON_PREFIX = b'{"type":"FeatureCollection","laneweave_findings":1,"features":[\n'
_SIGNATURES_BY_SUFFIX = {
    ".csv": re.escape(",".join(COLUMNS).encode("utf-8-sig")) + rb"\r\n",
    ".json": rb'\{"findings":\[(\]|\{"rank":1,)',
    ".geojson": re.escape(_GEOJSON_PREFIX),
}
FINDINGS_SUFFIXES = tuple(_SIGNATURES_BY_SUFFIX)
# A spreadsheet would turn such an id or category into a number, a date or a truth value.
_NUMBER_LIKE_PATTERN = re.compile(r"\s*([\d.,:/%eE+\- ]*\d[\d.,:/%eE+\- ]*|true|false)\s*", re.IGNORECASE)
MAX_SPREADSHEET_INTEGER = 10**15


def check_findings_output(path: Path) -> None:
    """Raise ``InputError`` unless findings can be written to ``path`` without destroying data."""
    check_signature(path, _SIGNATURES_BY_SUFFIX[path.suffix.lower()], "a list of findings")


def check_findings_reference(path: Path, reference: Reference | None) -> None:
    """Raise ``InputError`` if the format of ``path`` needs a georeference and there is none."""
    if reference is None and path.suffix.lower() == ".geojson":
        raise InputError(
            f"{path}: GeoJSON needs a georeference, and the map has none: pass origin (--origin LAT,LON) or "
            "crs (--crs), or write .json or .csv"
        )


def write_findings(validation: Validation, path: Path) -> None:
    """Write the format that the suffix of ``path`` names, atomically."""
    encode = {".csv": _encode_csv, ".json": encode_findings_json, ".geojson": _encode_geojson}[path.suffix.lower()]
    write_atomically(path, encode(validation))


def encode_findings_json(validation: Validation) -> bytes:
    """Return the findings and the coverage as one JSON object."""
    findings = [
        row | {"points": finding.points_m.round(3).tolist()}
        for row, finding in zip(_iterate_rows(validation), validation, strict=True)
    ]
    coverage = {
        "cell_m": COVERAGE_CELL_M,
        "length_by_passes_m": validation.length_by_passes_m,
        "cells": validation.coverage,
    }
    document = {"findings": findings, "site": validation.site, "reference": validation.reference}
    return msgspec.json.encode(document | {"coverage": coverage if validation.length_by_passes_m else None}) + b"\n"


def _iterate_rows(validation: Validation) -> Iterator[dict[str, object]]:
    positions_m = np.array([finding.position_m for finding in validation]).reshape(-1, 2)
    reference = validation.reference
    degrees = to_degrees(positions_m, reference).round(7).tolist() if reference else [(None, None)] * len(positions_m)
    for rank, (finding, position_m, (longitude, latitude)) in enumerate(
        zip(validation, positions_m.round(2).tolist(), degrees, strict=True), 1
    ):
        names = (finding.kind, finding.category, finding.element_id, finding.lane_id)
        values = (rank, round(float(finding.severity), 4), *names, *position_m, latitude, longitude, finding.message)
        yield dict(zip(COLUMNS, values, strict=True))


def _encode_csv(validation: Validation) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([COLUMNS, *(map(_escape_cell, row.values()) for row in _iterate_rows(validation))])
    return text.getvalue().encode("utf-8-sig")  # Without the byte order mark, Excel assumes a legacy encoding.


def _escape_cell(value: object) -> object:
    """Prefix an apostrophe to a value that a spreadsheet would evaluate, convert or round."""
    is_long_integer = isinstance(value, int) and abs(value) >= MAX_SPREADSHEET_INTEGER
    if is_long_integer or (isinstance(value, str) and _NUMBER_LIKE_PATTERN.fullmatch(value[:100])):
        return f"'{value}"
    return escape_formula(value)


def _encode_geojson(validation: Validation) -> bytes:
    reference = validation.reference
    assert reference is not None  # See check_findings_reference.
    rows = [{"layer": "findings"} | row for row in _iterate_rows(validation)]
    rows += [{"layer": "coverage"} | asdict(cell) for cell in validation.coverage]
    lines_m = [finding.points_m[:, :2] for finding in validation] + [cell.outline_m for cell in validation.coverage]
    lines_deg = transform_lines(lines_m, lambda points_m: to_degrees(points_m, reference))
    features = [
        msgspec.json.encode({"type": "Feature", "properties": row, "geometry": _build_geometry(line_deg, row["layer"])})
        for row, line_deg in zip(rows, lines_deg, strict=True)
    ]
    return _GEOJSON_PREFIX + b",\n".join(features) + b"\n]}\n"


def _build_geometry(line_deg: Floats, layer: object) -> dict[str, object]:
    coordinates = line_deg.round(9).tolist()
    if layer == "coverage":
        return {"type": "Polygon", "coordinates": [coordinates]}
    if len(coordinates) == 1:
        return {"type": "Point", "coordinates": coordinates[0]}
    return {"type": "LineString", "coordinates": coordinates}
