"""The georeference of a site frame."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reference:
    """A site's x and y, plus ``offset_m``, are the easting and northing of a projected coordinate system."""

    crs: str
    """Anything that pyproj reads, such as ``EPSG:32617``."""
    offset_m: tuple[float, float] = (0.0, 0.0)


def _build_nuscenes_reference(latitude_deg: float, longitude_deg: float) -> Reference:
    # The devkit uses a spherical azimuthal equidistant projection, centred on each map's south-west corner.
    return Reference(f"+proj=aeqd +lat_0={latitude_deg} +lon_0={longitude_deg} +R=6378137 +units=m")


KNOWN_SITES = {
    "boston-seaport": _build_nuscenes_reference(42.336849169438615, -71.05785369873047),
    "singapore-onenorth": _build_nuscenes_reference(1.2882100868743724, 103.78475189208984),
    "singapore-hollandvillage": _build_nuscenes_reference(1.2993652317780957, 103.78217697143555),
    "singapore-queenstown": _build_nuscenes_reference(1.2782562240223188, 103.76741409301758),
    "ATX": Reference("EPSG:32614", (621150.027, 3349890.000)),
    "DTW": Reference("EPSG:32617", (320669.935, 4685369.999)),
    "MIA": Reference("EPSG:32617", (580560.009, 2850960.000)),
    "PAO": Reference("EPSG:32610", (576480.001, 4141379.935)),
    "PIT": Reference("EPSG:32617", (583710.007, 4477260.000)),
    "WDC": Reference("EPSG:32618", (323460.000, 4306469.987)),
}
