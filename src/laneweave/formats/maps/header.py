"""The metadata that an export stores with its geometry, so that it can be read back into the site frame."""

from typing import Self

import msgspec

from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.georeferencing.projection import to_degrees
from laneweave.model import Map, Reference
from laneweave.model.arrays import Floats

METADATA_KEY = "laneweave"
DEGREE_DECIMALS = 10
"""A resolution of 0.01 mm, so that a round trip preserves every point to the millimetre."""


class ExportHeader(msgspec.Struct, omit_defaults=True):
    """A map's site, georeference, region (WKT) and ``export_id``."""

    site: str | None = None
    reference: Reference | None = None
    region: str | None = None
    export_id: str | None = None

    @classmethod
    def from_map(cls, map_: Map) -> Self:
        return cls(map_.site, map_.reference, map_.region_wkt, map_.export_id)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        with prefix_errors(f"the {METADATA_KEY!r} metadata is invalid"):
            return msgspec.json.decode(text, type=cls)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def to_degrees(self, points_m: Floats) -> Floats:
        """Convert (N, 2) or (N, 3) site-frame points to longitude, latitude and any height, rounded for export."""
        assert self.reference is not None, "write_map rejects a map with no reference"
        return to_degrees(points_m, self.reference).round(DEGREE_DECIMALS)
