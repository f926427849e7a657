"""Georeferences: known sites, ``origin`` and ``crs``, reprojection, and GNSS poses."""

import json
from math import asin, atan2, cos, degrees, hypot, radians, sin

import numpy as np
import pytest
from hypothesis import given, strategies as st
from pyproj import Geod, Proj

import laneweave as lw
from laneweave.model.pose import compute_yaws_rad

WGS84 = Geod(ellps="WGS84")
# The devkits' origins: latitude, longitude and, for Argoverse 2, the UTM zone.
SITE_ORIGINS = {
    "boston-seaport": (42.336849169438615, -71.05785369873047, None),
    "singapore-onenorth": (1.2882100868743724, 103.78475189208984, None),
    "singapore-hollandvillage": (1.2993652317780957, 103.78217697143555, None),
    "singapore-queenstown": (1.2782562240223188, 103.76741409301758, None),
    "ATX": (30.27464237939507, -97.7404457407424, 14),
    "DTW": (42.29993066912924, -83.17555750783717, 17),
    "MIA": (25.77452579915163, -80.19656914449405, 17),
    "PAO": (37.416065, -122.13571963362166, 10),
    "PIT": (40.44177902989321, -80.01294377242584, 17),
    "WDC": (38.889377, -77.0355047439081, 18),
}


def build_line_map(site=None, x_m=2000.0, y_m=1500.0):
    return lw.Map([lw.MapElement("divider", [[x_m, y_m], [x_m + 10, y_m]])], site)


def export_first_position(map_, directory):
    """Return the longitude and latitude of the first point of the map's GeoJSON export."""
    lw.write_map(map_, directory / "map.geojson")
    return json.loads((directory / "map.geojson").read_text())["features"][0]["geometry"]["coordinates"][0]


def compute_distance_m(first_deg, second_deg):
    _, _, distance_m = WGS84.inv(*first_deg, *second_deg)
    return distance_m


@pytest.mark.parametrize("site", SITE_ORIGINS)
def test_known_site_matches_its_devkit_projection(site, tmp_path):
    latitude, longitude, zone = SITE_ORIGINS[site]
    if zone:
        utm = Proj(proj="utm", zone=zone, ellps="WGS84")
        expected = utm(*np.add(utm(longitude, latitude), (2000, 1500)), inverse=True)
    else:  # Along a great circle of a sphere.
        arc_rad = hypot(2000, 1500) / 6378137
        bearing_rad = atan2(2000, 1500)
        start_rad = radians(latitude)
        end_rad = asin(sin(start_rad) * cos(arc_rad) + cos(start_rad) * sin(arc_rad) * cos(bearing_rad))
        east_rad = atan2(sin(bearing_rad) * sin(arc_rad) * cos(start_rad), cos(arc_rad) - sin(start_rad) * sin(end_rad))
        expected = longitude + degrees(east_rad), degrees(end_rad)
    assert compute_distance_m(export_first_position(build_line_map(site), tmp_path), expected) < 0.002


def test_origin_alone_defines_east_and_north_axes(tmp_path):
    longitude, latitude, _ = WGS84.fwd(151.2, -33.9, degrees(atan2(2000, 1500)), 2500)
    map_ = lw.georeference(build_line_map(), origin="-33.9, 151.2")
    assert compute_distance_m(export_first_position(map_, tmp_path), (longitude, latitude)) < 0.002


def test_origin_with_crs_uses_the_axes_of_the_crs(tmp_path):
    map_ = lw.georeference(build_line_map(), crs="EPSG:32617", origin=SITE_ORIGINS["PIT"][:2])
    expected = export_first_position(build_line_map("PIT"), tmp_path)
    assert compute_distance_m(export_first_position(map_, tmp_path), expected) < 0.002


def test_x_is_the_easting_in_a_crs_that_lists_northing_first(tmp_path):
    map_ = lw.georeference(build_line_map(None, 500_000, 6_600_000), crs="EPSG:3006")
    longitude, latitude = export_first_position(map_, tmp_path)
    assert (longitude, round(latitude)) == (pytest.approx(15), 60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crs": "EPSG:4326"}, "not projected in metres"),
        ({"crs": "EPSG:2263"}, "not projected in metres"),
        ({"crs": "utm please"}, "unknown coordinate system"),
        ({"crs": "EPSG:32632"}, "outside that system's area.*--origin"),
        ({"origin": "48,137,11,575"}, "LAT,LON"),
        ({"origin": "139.7,35.7"}, "latitude within"),
        ({"origin": "nan,0"}, "LAT,LON"),
        ({"origin": (np.nan, 0)}, "latitude within"),
        ({"origin": "48.137,11.575,520"}, "LAT,LON"),
        ({"origin": "48N,11S"}, "LAT,LON"),
        ({"origin": "-33.9S,151.2E"}, "LAT,LON"),
        ({"origin": "48.137,11.575", "crs": "EPSG:3857"}, "stretches distances by 50%"),
        ({"origin": "35.7,139.7", "crs": "EPSG:32632"}, "stretches distances"),
    ],
)
def test_georeference_rejects_invalid_options(options, message):
    with pytest.raises(lw.InputError, match=message):
        lw.georeference(build_line_map(), **options)


@pytest.mark.parametrize(
    "origin",
    [
        "-33.875 -70.5",
        "(-33.875, -70.5)",
        "-33.875;-70.5",
        "-33,875; -70,5",
        "-33,875, -70,5",
        "\u221233.875,\xa0\u221270.5",
        "33.875° S, 70.5° W",
        "70.5w 33.875s",
        "33°52'30.0\"S 70°30'00.0\"W",
        "-3.3875e1,-7.05e1",
    ],
)
def test_georeference_parses_common_origin_notations(origin):
    assert "+lat_0=-33.875 +lon_0=-70.5 " in lw.georeference(build_line_map(), origin=origin).reference.crs


@pytest.mark.parametrize("crs", ["EPSG 32632", "epsg32632", "EPSG\xa032632"])
def test_georeference_accepts_an_epsg_code_without_a_colon(crs):
    assert lw.georeference(build_line_map(None, 7e5, 5e6), crs=crs).reference == lw.Reference("EPSG:32632")


@given(st.floats(-70, 70), st.floats(-180, 180))
def test_reproject_preserves_lengths_and_is_invertible(latitude, longitude):
    source = lw.georeference(build_line_map(), origin=(latitude, longitude))
    target = lw.georeference(build_line_map(), origin=(latitude + 0.01, longitude))
    reprojected = lw.reproject(source, target.reference)
    assert reprojected.length_m == pytest.approx(10, abs=1e-3)
    assert reprojected.elements[0].points[0, 1] == pytest.approx(1500 - 1110, abs=8)
    restored = lw.reproject(reprojected, source.reference)
    assert restored.elements[0].points == pytest.approx(source.elements[0].points, abs=1e-5)


def generate_fixes(latitude=60.0, longitude=11.999, heading=70.0):
    """Return 21 (lat, lon, heading) fixes 5 m apart. The default crosses a UTM zone border: convergence is 2.6°."""
    return [(*WGS84.fwd(longitude, latitude, heading, 5.0 * i)[1::-1], heading) for i in range(21)]


def write_drive_log(path, rows, keys=("lat", "lon", "heading"), **extra_fields):
    elements = [{"category": "divider", "points": [[-20, 2], [20, 2]]}]
    frames = [
        {
            "timestamp_ns": i * 10**9,
            "pose": row and dict(zip(keys, row, strict=True)),
            "elements": elements,
            **extra_fields,
        }
        for i, row in enumerate(rows)
    ]
    path.write_text("\n".join(map(json.dumps, frames)))
    return path


@pytest.mark.parametrize("options", [(), ("--origin", "60.01,12.01"), ("--crs", "EPSG:25833")])
@pytest.mark.parametrize("from_table", [False, True])
def test_merge_with_gnss_poses_preserves_line_positions(run, tmp_path, options, from_table):
    log = write_drive_log(tmp_path / "a.jsonl", [None] * 21 if from_table else generate_fixes())
    if from_table:  # Every other fix, as a spreadsheet saves it.
        rows = [f"{i * 10**9};{lat};{lon};{heading}" for i, (lat, lon, heading) in enumerate(generate_fixes())][::2]
        text = "\r\n".join(["Timestamp_ns;Latitude;Longitude;Heading (deg)", *rows]).replace(".", ",")
        (tmp_path / "gps.csv").write_text(text)
        options = (*options, "--poses", tmp_path / "gps.csv")
    status, _, stderr = run("merge", log, "-o", tmp_path / "map.geojson", *options)
    assert status == 0, stderr
    (feature,) = json.loads((tmp_path / "map.geojson").read_text())["features"]
    for point in feature["geometry"]["coordinates"]:
        bearing, _, distance_m = WGS84.inv(11.999, 60.0, *point)
        assert distance_m * sin(radians(70 - bearing)) == pytest.approx(2, abs=0.01)


def test_gnss_drives_of_a_site_share_a_frame_and_survive_conversion(tmp_path):
    write_drive_log(tmp_path / "a.jsonl", generate_fixes(), site="x")
    write_drive_log(tmp_path / "b.jsonl", generate_fixes()[15:], ("latitude", "longitude", "heading"), site="x")
    first, second = lw.read_drives(tmp_path)
    assert first.reference == second.reference == lw.Reference("EPSG:32632")
    assert second.site_from_ego == pytest.approx(first.site_from_ego[15:], abs=1e-4)
    (restored,) = lw.read_drives(lw.write_drives([first], tmp_path / "out"))
    assert restored.reference == first.reference
    assert restored.site_from_ego == pytest.approx(first.site_from_ego, abs=1e-4)


def test_gnss_poses_at_a_known_site_use_its_frame(tmp_path):
    latitude, longitude, _ = SITE_ORIGINS["boston-seaport"]
    log = write_drive_log(tmp_path / "a.jsonl", generate_fixes(latitude, longitude, 0), site="boston-seaport")
    (drive,) = lw.read_drives(log)
    first_pose = drive.site_from_ego[0]
    assert (*first_pose[:2, 3], compute_yaws_rad(first_pose)) == pytest.approx((0, 0, np.pi / 2), abs=1e-6)


def test_read_drives_drops_frames_without_a_gnss_fix(tmp_path):
    (drive,) = lw.read_drives(write_drive_log(tmp_path / "a.jsonl", [(0, 0, 0), (60, 12, None), *generate_fixes()]))
    assert (len(drive), drive.dropped) == (21, {"frames with no pose": 2})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(lat, lon, radians(heading)) for lat, lon, heading in generate_fixes()], "line 1: .*sideways"),
        ([(lon, lat, heading) for lat, lon, heading in generate_fixes()], "line 1: .*swapped"),
        ([(60, 12, 0), (6000.1, 1200.2, 0)], "line 2: .*out of range"),
    ],
)
def test_read_drives_rejects_gnss_in_other_units(tmp_path, rows, message):
    with pytest.raises(lw.InputError, match=message):
        lw.read_drives(write_drive_log(tmp_path / "a.jsonl", rows))


def test_read_drives_rejects_one_origin_for_two_sites(tmp_path):
    for site in "xy":
        write_drive_log(tmp_path / f"{site}.jsonl", generate_fixes(), site=site)
    with pytest.raises(lw.InputError, match="applies to one site"):
        lw.read_drives(tmp_path, origin="60,12")


def test_merge_requires_a_reference_to_mix_gnss_and_metric_poses(run, tmp_path):
    write_drive_log(tmp_path / "a.jsonl", generate_fixes(), site="x")
    write_drive_log(tmp_path / "b.jsonl", [(5.0 * i, 0, 0) for i in range(9)], ("x", "y", "yaw"), site="x")
    status, _, stderr = run("merge", tmp_path, "-o", tmp_path / "maps")
    assert status == 1
    assert "may not share a frame" in stderr
    status, _, stderr = run("merge", tmp_path, "-o", tmp_path / "maps", "--origin", "60,12")
    assert status == 0, stderr
    assert "+lat_0=60.0" in lw.read_map(tmp_path / "maps/x.json").reference.crs
