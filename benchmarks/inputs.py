"""Inputs of any size for ``commands.py``: copies of the real drives at new locations, in every format."""

import hashlib
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

import laneweave as lw
from laneweave.model.pose import build_planar_poses

sys.path.append(str(Path(__file__).parents[1] / "tests" / "formats"))
import writers

SITE = "city"
ORIGIN = (48.137, 11.575)
SPACING_M = 5000.0
FIRST_TIMESTAMP_NS = 1_600_000_000 * 10**9
READABLE_MAP_SUFFIXES = (".json", ".geojson", ".parquet", ".gpkg", ".osm")


def generate_drive_copies(real_directory: Path, drive_count: int):
    """Yield (drive, truth map). Each copy of each site is rotated and translated, so that no two tiles are equal."""
    drives = lw.read_drives(real_directory / "drives")
    truths = lw.read_truths(real_directory / "truth")
    sites = sorted({drive.site for drive in drives})
    for index in range(drive_count):
        copy_index, drive_index = divmod(index, len(drives))
        drive = drives[drive_index]
        pose = build_planar_poses(SPACING_M * copy_index, SPACING_M * sites.index(drive.site), 0.6 * copy_index)

        def transform_points(points_m, pose=pose):
            return points_m[:, :2] @ pose[:2, :2].T + pose[:2, 3]

        truth = truths[drive.name]
        elements = [replace(element, points=transform_points(element.points)) for element in truth.elements]
        region = shapely.transform(shapely.from_wkt(truth.region_wkt), transform_points)
        drive_copy = replace(
            drive,
            name=f"{drive.name}-{copy_index}",
            site=SITE,
            site_from_ego=pose @ drive.site_from_ego,
            timestamps_ns=FIRST_TIMESTAMP_NS + index * 10**11 + np.arange(len(drive)) * 5 * 10**8,
        )
        yield drive_copy, lw.Map(elements, SITE, region.wkt)


def write_inputs(real_directory: Path, drive_count: int, output_directory: Path) -> None:
    """Write drive logs, truth maps, detector files, merged maps and a store."""
    drives, truths = zip(*generate_drive_copies(real_directory, drive_count), strict=True)
    drive_directory = output_directory / "drives"
    lw.write_drives(drives, drive_directory)
    for drive, truth in zip(drives, truths, strict=True):
        lw.write_map(truth, output_directory / "truth" / f"{drive.name}.json")
    write_detector_files([build_scene(drive) for drive in drives], output_directory)
    lw.merge_files(drive_directory, output_directory / "maps", per_drive=True)
    lw.merge_files(drive_directory, output_directory / "plain.json", origin=ORIGIN)
    lw.merge_files(drive_directory, output_directory / "other.json", origin=ORIGIN, engine="geometric")
    map_ = lw.add_lanes(lw.read_map(output_directory / "plain.json"), drives)
    for suffix in READABLE_MAP_SUFFIXES:
        lw.write_map(map_, output_directory / f"lanes{suffix}")
    lw.MapStore(output_directory / "store").add(drive_directory)


def build_scene(drive: lw.Drive, queries: int = 0) -> writers.Scene:
    """Convert ``drive``, padding each frame to ``queries`` lines with shifted low-score copies, as a detector does."""
    rng = np.random.default_rng(0)
    frames = []
    for frame in drive.frames():
        pose = frame.pose.site_from_ego
        lines = [
            writers.SceneLine(element.category, element.score, element.points[:, :2] @ pose[:3, :2].T + pose[:3, 3])
            for element in frame.elements
        ]
        for line in (lines * queries)[len(lines) : queries]:
            score = rng.uniform(0, 0.2)
            lines.append(writers.SceneLine(line.category, score, line.points_m + rng.normal(0, (1.5, 1.5, 0))))
        token = hashlib.md5(str(frame.timestamp_ns).encode()).hexdigest()
        frames.append(writers.SceneFrame(frame.timestamp_ns, token, pose, lines))
    return writers.Scene(drive.name, SITE, frames, is_nuscenes=True)


def write_detector_files(scenes, directory: Path, *, only_submission: bool = False) -> None:
    """Write result files and pose sources. The writers take one scene, so files that name scenes are concatenated."""
    combined = replace(scenes[0], frames=[frame for scene in scenes for frame in scene.frames])
    writers.write_streammapnet(combined, directory)
    tables = [writers.write_csv_table(scene, directory).read_text().splitlines(keepends=True) for scene in scenes]
    header = tables[0][0]
    (directory / "poses.csv").write_text("".join([header, *(row for table in tables for row in table[1:])]))
    if only_submission:
        return
    writers.write_maptr(combined, directory)
    writers.write_nuscenes_root(combined, directory)
    for write in (writers.write_maptracker_pickle, writers.write_streammapnet_infos):
        records = [record for scene in scenes for record in pickle.loads(write(scene, directory).read_bytes())]
        write(scenes[0], directory).write_bytes(pickle.dumps(records, 4))
    # Argoverse 2 tokens are timestamps, so these files are matched by time.
    timed_frames = [replace(frame, token=str(frame.timestamp_ns)) for frame in combined.frames]
    timed = replace(combined, frames=timed_frames, is_nuscenes=False)
    writers.write_streammapnet(timed, directory / "timed")
    writers.write_tum_trajectory(timed, directory / "timed")
    for scene in scenes:
        writers.write_argoverse2_root(replace(scene, site="PIT"), directory / "timed")
