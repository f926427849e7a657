"""Pairing of maps and drives with their ground truth."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import shapely

from laneweave.evaluation.default_window import DEFAULT_WINDOW, describe_window_mismatch
from laneweave.formats.detections.drives import read_drives
from laneweave.formats.ground_truth import read_truths, read_worlds
from laneweave.formats.maps.dispatch import list_map_files, read_map
from laneweave.geometry.clipping import MapClipper, clip_map, parse_region, to_multipolygon
from laneweave.geometry.footprints import compute_footprints
from laneweave.georeferencing.maps import reproject
from laneweave.georeferencing.poses import reproject_drive
from laneweave.model import Drive, Frame, Lane, Map, Window, World
from laneweave.model.window import parse_window
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress
from laneweave.runtime.text import format_names

MapSource = Map | Mapping[str, Map] | PathLike
"""One map, maps by name, or a file or directory of maps."""
DriveSources = PathLike | Drive | Iterable[PathLike] | Iterable[Drive] | Iterable[Frame]
"""Files, directories or globs of detections, drives, or the frames of one drive."""

_UNNAMED = ""


class MapPair(NamedTuple):
    """A ground truth map with its name, and the map to score against it, in the same frame."""

    name: str
    predicted: Map
    truth: Map
    predicted_lanes: Sequence[Lane] = ()
    """Not clipped to the ground truth's region, and neither are ``truth_lanes``."""
    truth_lanes: Sequence[Lane] = ()


class DriveCoverage(NamedTuple):
    """A drive in the frame of its ground truth, and the part of that ground truth which each frame covers."""

    drive: Drive
    truth: Map
    clipper: MapClipper
    footprints: list[shapely.Geometry]
    """Each frame's window in the site frame, intersected with the ground truth's region. It may be empty."""


def load_maps(maps: MapSource) -> Mapping[str, Map]:
    """Return maps by name. A file's name is its stem, and a single ``Map`` has the empty name."""
    if not isinstance(maps, str | os.PathLike):
        return _validate_maps(maps)
    path = Path(maps)
    files = list_map_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"found no map in {maps}")
    return {unquote(file.stem): read_map(file) for file in files}


def load_truth_maps(truth: MapSource) -> Mapping[str, Map]:
    """Return maps by name like ``load_maps``, but read files in any ground truth format."""
    return read_truths(truth) if isinstance(truth, str | os.PathLike) else _validate_maps(truth)


def load_truth_worlds(truth: MapSource | World) -> Mapping[str, World]:
    """Return the maps of ``load_truth_maps`` with their lanes."""
    if isinstance(truth, str | os.PathLike):
        return read_worlds(truth)
    if isinstance(truth, World):
        return {_UNNAMED: replace(truth, truth=_validate_maps(truth.truth)[_UNNAMED])}
    return {name: World(map_, map_.lanes) for name, map_ in _validate_maps(truth).items()}


def load_drives(
    source: DriveSources, *, poses: PathLike | None, site: str | None, producer: str | None, progress: Progress
) -> list[Drive]:
    """Return the drives of ``source``, reading it as ``read_drives`` does if it consists of paths."""
    items = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not items:
        raise InputError("drives must not be empty: there are no drives to score")
    if len(paths := [item for item in items if isinstance(item, str | os.PathLike)]) == len(items):
        return read_drives(paths, poses=poses, site=site, producer=producer, progress=progress)
    if poses is not None or producer is not None:
        raise InputError("poses and producer apply only to drives that are given as paths")
    if len(frames := [item for item in items if isinstance(item, Frame)]) == len(items):
        return [Drive.from_frames(frames, site=site)]
    if len(drives := [item for item in items if isinstance(item, Drive)]) < len(items):
        type_names = format_names(sorted({type(item).__name__ for item in items}))
        raise InputError(f"drives must be all paths, all Drive or all Frame, got {type_names}")
    return [replace(drive, site=site) if site and not drive.site else drive for drive in drives]


def is_single_map(maps: MapSource) -> bool:
    """Return whether ``maps`` is one map or file, as opposed to a collection that must cover all the ground truth."""
    return Path(maps).is_file() if isinstance(maps, str | os.PathLike) else isinstance(maps, Map)


def _validate_maps(maps: Map | Mapping[str, Map]) -> Mapping[str, Map]:
    maps = {_UNNAMED: maps} if isinstance(maps, Map) else maps
    if not isinstance(maps, Mapping) or not maps or not all(isinstance(map_, Map) for map_ in maps.values()):
        raise InputError(f"expected a Map, a path, or a non-empty dict of Map by name, got {type(maps).__name__}")
    for name, map_ in maps.items():
        for number, element in enumerate(map_.elements, 1):
            if not (len(element.points) and np.isfinite(element.points).all() and np.isfinite(element.score)):
                raise InputError(
                    f"map {name or 'with no name'}, element {number}: it has no points, or NaN or infinity"
                )
    return maps


def pair_maps(
    maps: Mapping[str, Map], truths: Mapping[str, Map], *, is_single: bool, clipped_names: Collection[str] = ()
) -> tuple[list[MapPair], list[str]]:
    """Pair each ground truth with the map of the same name, or else with its site's map clipped to its region.

    A ground truth with neither is paired with an empty map, or is skipped if ``is_single`` (see ``is_single_map``).
    For a ground truth in ``clipped_names``, the map of the same name is clipped too.

    Returns:
        The pairs, and report notes on dropped and unpaired input.
    """
    map_names = _match_map_names(maps, truths, is_single)
    if not map_names:
        raise InputError(
            f"no map ({format_names(maps)}) is named after a truth map ({format_names(truths)}) or after its site: "
            "rename them, or pass one map and one truth"
        )
    get_reprojected_map = cache(lambda map_name, reference: reproject(maps[map_name], reference))
    get_clipper = cache(MapClipper)
    pairs = []
    for name, truth in truths.items():
        map_name = map_names.get(name)
        if map_name is not None:
            region = None if map_name == name != _UNNAMED and name not in clipped_names else parse_region(truth)
            map_ = get_reprojected_map(map_name, truth.reference)
            predicted = map_ if region is None else Map(get_clipper(map_).clip_elements(region))
            pairs.append(MapPair(name, predicted, truth, map_.lanes))
        elif not is_single:
            pairs.append(MapPair(name, Map([]), truth))
    notes = describe_dropped("truth", (pair.truth.dropped for pair in pairs))
    if missing := [pair.name for pair in pairs if pair.name not in map_names]:
        notes.append(f"Truth maps with no map, counted as missed: {len(missing)} ({format_names(missing)})")
    if unused := sorted(maps.keys() - map_names.values()):
        notes.append(f"Maps with no truth, not scored: {len(unused)} ({format_names(unused)})")
    return pairs, notes


def _match_map_names(maps: Mapping[str, Map], truths: Mapping[str, Map], is_single: bool) -> dict[str, str]:
    """Return a key of ``maps`` for each key of ``truths`` that has a map."""
    map_names = {}
    for name, truth in truths.items():
        if name in maps and truth.site in maps and truth.site != name:
            raise InputError(
                f"the maps {name!r} and {truth.site!r} both cover the truth {name!r}: "
                "keep drive maps and site maps in separate directories"
            )
        if name in maps or truth.site in maps:
            map_names[name] = name if name in maps else str(truth.site)
    if is_single and not map_names:
        ((map_name, map_),) = maps.items()
        same_site = [
            name for name, truth in truths.items() if map_.site is not None and map_.site in (name, truth.site)
        ]
        return dict.fromkeys(truths if len(truths) == 1 else same_site, map_name)
    return map_names


def find_drive_truth[T](drive: Drive, truths: Mapping[str, T]) -> T | None:
    """Return the entry of ``truths`` named after the drive, or else after its site, or else the only entry."""
    for name in (drive.name, drive.site):
        if name is not None and name in truths:
            return truths[name]
    return next(iter(truths.values())) if len(truths) == 1 else None


def pair_drives[T](drives: Sequence[Drive], truths: Mapping[str, T]) -> tuple[list[tuple[Drive, T]], list[str]]:
    """Return each drive that has an entry in ``truths`` with that entry, and report notes on the input left out."""
    matches = [(drive, find_drive_truth(drive, truths)) for drive in drives]
    pairs = [(drive, truth) for drive, truth in matches if truth is not None]
    missing = [drive.name for drive, truth in matches if truth is None]
    if not pairs:
        raise InputError(
            f"no truth map ({format_names(truths)}) is named after a drive ({format_names(missing)}) or its site"
        )
    notes = describe_dropped("drives", (drive.dropped for drive in drives))
    if missing:
        notes.append(f"Drives with no truth, not scored: {len(missing)} ({format_names(missing)})")
    return pairs, notes


def compute_drive_coverage(
    drives: Drive | Iterable[Drive], truths: Mapping[str, Map], window: Window | str | None
) -> tuple[list[DriveCoverage], list[str]]:
    """Return the coverage of each drive that has ground truth, and report notes on the input left out.

    A ``window`` of ``None`` is ``DEFAULT_WINDOW``.
    """
    window = parse_window(window)
    pairs, notes = pair_drives([drives] if isinstance(drives, Drive) else list(drives), truths)
    if window is None:
        notes += describe_window_mismatch([drive for drive, _ in pairs])
    get_clipper = cache(MapClipper)
    coverages = []
    for drive, truth in pairs:
        drive = reproject_drive(drive, truth.reference)
        clipper = get_clipper(truth)
        footprints = list(compute_footprints(window or DEFAULT_WINDOW, drive.site_from_ego))
        if clipper.map_region is not None:
            footprints = [
                footprint if isinstance(footprint, shapely.Polygon) else to_multipolygon(footprint)
                for footprint in shapely.intersection(footprints, clipper.map_region)
            ]
        coverages.append(DriveCoverage(drive, truth, clipper, footprints))
    return coverages, notes


def clip_truth_per_drive(coverages: Iterable[DriveCoverage]) -> dict[str, Map]:
    """Return by drive name the ground truth inside the union of the drive's footprints."""
    truths = {}
    for drive, truth, clipper, footprints in coverages:
        if drive.name in truths:
            raise InputError(f"two drives are named {drive.name!r}: score them separately")
        clipped = clip_map(clipper, to_multipolygon(shapely.union_all(footprints)), intersect_regions=False)
        truths[drive.name] = replace(clipped, site=drive.site or truth.site)
    return truths


def describe_dropped(subject: str, dropped_counts: Iterable[Mapping[str, int]]) -> list[str]:
    """Return a report note for each reason in the sum of ``dropped_counts``."""
    dropped = sum(map(Counter, dropped_counts), Counter[str]())
    return [f"Dropped from the {subject}, {reason}: {count:,}" for reason, count in dropped.items()]


def describe_unscored_lines(line_categories: Iterable[str], scored_categories: Collection[str]) -> list[str]:
    """Return a report note on the predicted lines whose category the ground truth lacks, or no note if none does."""
    unscored = [category for category in line_categories if category not in scored_categories]
    if not unscored:
        return []
    names = format_names(sorted(set(unscored)))
    return [f"Lines of a category that the truth lacks, not scored: {len(unscored):,} ({names})"]
