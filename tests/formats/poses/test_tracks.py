"""GNSS tracks without a heading: GPX, NMEA, CSV and the drive log."""

import operator
from datetime import UTC, datetime, timedelta
from functools import reduce

import numpy as np
import pyproj
import pytest
from formats.poses.trajectories import Segment, compute_errors_deg, simulate_track
from formats.writers import write_jsonl

import laneweave as lw
from laneweave.formats.parsing.pose_table import PoseSelection
from laneweave.formats.poses.sources import read_pose_table
from laneweave.model.pose import compute_yaws_rad

# The track starts standing, and passes midnight in the southern and western hemispheres.
TRACK = simulate_track([Segment(5, 0), Segment(15, 8, 0.005)], 1)
START = datetime(2024, 12, 31, 23, 59, 50, tzinfo=UTC)
TIMES = [START + timedelta(seconds=time_s) for time_s in TRACK.times_s]
TIMES_NS = [int(time.timestamp()) * 10**9 for time in TIMES]
ORIGIN = (-33.45, -70.66)
LONGITUDES, LATITUDES = pyproj.Proj(proj="tmerc", lat_0=ORIGIN[0], lon_0=ORIGIN[1])(*TRACK.xy_m.T, inverse=True)
FIXES = list(zip(TIMES, LATITUDES.tolist(), LONGITUDES.tolist(), strict=True))
ELEMENTS = [{"category": "divider", "points": [[0, 1], [9, 1]]}]


def format_gpx(fixes=FIXES):
    points = [
        f'<trkpt lat="{lat}" lon="{lon}"><ele>520</ele><time>{time.isoformat()}</time></trkpt>'
        for time, lat, lon in fixes
    ]
    return (
        '<?xml version="1.0"?>\n<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1"><wpt lat="1" lon="2"/>'
        f"<trk><trkseg>{''.join(points[:8])}</trkseg><trkseg>{''.join(points[8:])}</trkseg></trk></gpx>"
    )


def format_sentence(body):
    return f"${body}*{reduce(operator.xor, body.encode()):02X}"


def format_nmea(kinds=("GGA", "RMC"), template="{}\r\n"):
    sentences = []
    for time, lat, lon in FIXES:
        position = f"{int(-lat):02}{-lat % 1 * 60:010.7f},S,{int(-lon):03}{-lon % 1 * 60:010.7f},W"
        bodies = {
            "GGA": f"GNGGA,{time:%H%M%S}.00,{position},1,08,0.8,520.0,M,25.0,M,,",
            "RMC": f"GNRMC,{time:%H%M%S}.00,A,{position},0.0,,{time:%d%m%y},,,A",
            "GLL": f"GPGLL,{position},{time:%H%M%S}.00,A,A",
            "GNS": f"GNGNS,{time:%H%M%S}.00,{position},AN,08,0.8,520.0,25.0,,,V",
            "GST": f"GNGST,{time:%H%M%S}.00,1.0,7.0,1.0,0.0,1.0,7.0,9.0",
            "ZDA": f"GNZDA,{time:%H%M%S}.00,{time:%d,%m,%Y},00,00",
        }
        sentences += [format_sentence(bodies[kind]) for kind in kinds]
    return "".join(map(template.format, sentences))


def format_csv(time_column, format_time):
    return f"{time_column},Latitude,Longitude\n" + "".join(
        f"{format_time(time)},{lat},{lon}\n" for time, lat, lon in FIXES
    )


@pytest.fixture
def read_with_track(tmp_path):
    def read_drive(text, times_ns=TIMES_NS):
        (tmp_path / "track").write_text(text)
        log = write_jsonl(tmp_path / "drive.jsonl", [{"timestamp_ns": time, "elements": ELEMENTS} for time in times_ns])
        (drive,) = lw.read_drives(log, poses=tmp_path / "track", origin=ORIGIN)
        return drive

    return read_drive


def assert_matches_track(drive):
    assert np.abs(drive.site_from_ego[:, :2, 3] - TRACK.xy_m).max() < 0.01
    assert compute_errors_deg(compute_yaws_rad(drive.site_from_ego), TRACK.yaws_rad).max() < 1


TEXTS = {
    "gpx": format_gpx(),
    "gpx_with_bom": "\ufeff" + format_gpx(),
    "nmea": format_nmea(),
    "nmea_rmc": format_nmea(["RMC"]),
    "nmea_without_date": format_nmea(["GGA"]),
    "nmea_gll_zda": format_nmea(["GLL", "ZDA"]),
    "nmea_gns": format_nmea(["GNS"]),
    "nmea_in_android_log": format_nmea(template="NMEA,{},1735689590000\n"),
    "nmea_without_checksums": "\n".join(line[:-3] for line in format_nmea().splitlines()),
    "csv_iso": format_csv("Time", datetime.isoformat),
    "csv_unix_seconds": format_csv("timestamp", datetime.timestamp),
    "csv_unix_milliseconds": format_csv("timestamp", lambda time: int(time.timestamp()) * 1000),
    "csv_unit_in_name": format_csv("time (us)", lambda time: int(time.timestamp()) * 10**6),
}


@pytest.mark.parametrize("name", TEXTS)
def test_track_gives_the_true_poses(read_with_track, name):
    drive = read_with_track(TEXTS[name])
    assert_matches_track(drive)
    assert (drive.dropped, drive.accuracies_m) == ({}, None)


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_drive_log_needs_no_heading(tmp_path, has_timestamps):
    frames = [
        {"timestamp_ns": time_ns if has_timestamps else None, "pose": {"lat": lat, "lon": lon}, "elements": ELEMENTS}
        for time_ns, (_, lat, lon) in zip(TIMES_NS, FIXES, strict=True)
    ]
    assert_matches_track(lw.read_drives(write_jsonl(tmp_path / "drive.jsonl", frames), origin=ORIGIN)[0])


def test_nmea_takes_height_from_gga_and_accuracy_from_gst(read_with_track):
    drive = read_with_track(format_nmea(["RMC", "GGA", "GST"]))
    assert np.allclose(drive.accuracies_m, 5)
    assert np.allclose(drive.site_from_ego[:, 2, 3], 520)


def test_corrupt_and_void_sentences_give_no_position(read_with_track):
    lines = format_nmea(["RMC"]).splitlines()
    lines[8] = lines[8].replace(",S,", ",N,")
    lines[12] = format_sentence(lines[0][1:-3].replace("235950.00,A", "000002.00,V"))
    drive = read_with_track("\n".join([*lines, lines[0][:30]]))
    assert drive.dropped == {"NMEA sentences that are corrupt": 2, "frames with no pose": 1}
    assert np.abs(drive.site_from_ego[:, :2, 3] - np.delete(TRACK.xy_m, 12, axis=0)).max() < 0.2


ERRORS = {
    "invalid or truncated GPX": format_gpx()[:-40],
    "no track point .* has a <time>": format_gpx().replace("time>", "cmt>"),
    "XML entity": format_gpx().replace("\n", '<!DOCTYPE gpx [<!ENTITY a "b">]>'),
    "overlap in time": format_gpx(FIXES[::2] + FIXES[1::2]).replace(
        "</trkseg><trkseg>", "</trkseg></trk><trk><trkseg>"
    ),
    "never moves": format_gpx(FIXES[:4]),
    "no RMC, GGA, GNS or GLL sentence has a valid fix": format_sentence("GPRMC,,V,,,,,,,,,,N"),
    "no RMC or ZDA sentence gives the date": format_nmea(["GGA"]),
    f"timestamp_ns=5 .* the poses span {TIMES_NS[0]} to": format_nmea(),
}


@pytest.mark.parametrize("message", ERRORS)
def test_unusable_track_error_names_the_cause(read_with_track, message):
    with pytest.raises(lw.InputError, match=f"track.*{message}"):
        read_with_track(ERRORS[message], [5])


def test_real_phone_receiver_agrees_with_the_reference_poses(shared):
    selection = PoseSelection(frozenset(), frozenset(), frozenset())
    receiver, reference = (
        read_pose_table(shared / "data/openpilot" / name, selection) for name in ("receiver.nmea", "poses.csv")
    )
    assert receiver.timestamps_ns[0] == datetime(2018, 8, 2, 16, 14, 50, tzinfo=UTC).timestamp() * 10**9
    distances_m = np.linalg.norm(receiver.site_from_ego[:, None, :2, 3] - reference.site_from_ego[:, :2, 3], axis=2)
    expected_rad = compute_yaws_rad(reference.site_from_ego)[distances_m.argmin(axis=1)]
    assert distances_m.shape == (30, 1200)
    assert distances_m.min(axis=1).max() < 5
    assert np.median(compute_errors_deg(compute_yaws_rad(receiver.site_from_ego), expected_rad)) < 1
