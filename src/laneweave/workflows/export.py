"""Writing merged maps: choosing each output path, georeferencing, adding lanes, and summarizing the result."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from laneweave.fleet.prior.report import UpdateReport
from laneweave.formats.maps.dispatch import LANELET2, check_reference, get_export_format, is_map_file, write_map
from laneweave.formats.maps.lanelet2_projector import find_shared_origin_m
from laneweave.formats.maps.overwrite import check_map_output
from laneweave.georeferencing.maps import georeference
from laneweave.georeferencing.projection import Origin
from laneweave.model import Drive, Map, Trajectory
from laneweave.model.findings import DriveFinding
from laneweave.model.map import Alignment, History
from laneweave.model.sites import check_single_site
from laneweave.runtime.filesystem import check_writable, encode_file_stem
from laneweave.runtime.progress import Progress


@dataclass(frozen=True)
class MergeSummary:
    """The paths that ``merge_files`` or ``MapStore.export`` wrote, and totals over all their maps."""

    paths: tuple[Path, ...]
    drives: int
    frames: int
    elements: int
    length_m: float
    dropped: Mapping[str, int]
    elapsed_s: float
    lanes: int = 0
    alignments: Sequence[Alignment] = ()
    findings: Sequence[DriveFinding] = ()
    """The drives that were refused, or whose time offset was corrected, in order of name."""
    histories: Mapping[str, History] = field(default_factory=dict)
    """The revisions and suspected changes of each site that has several dated drives."""
    timestamp_faults: Mapping[str, int] = field(default_factory=dict)
    """The number of drives that change detection cannot use, by reason."""
    rebuilt_tiles: int = 0
    """The number of a store's tile files that were missing or corrupt, and were merged again."""
    update: UpdateReport | None = None
    """Set for a merge with a prior map. ``histories`` then holds only the changes of this update."""


class PendingMap(NamedTuple):
    """A map that is built only when it is written, so that one map is in memory at a time."""

    empty_map: Map
    """Holds the site, and the reference if the drives determine one."""
    drive_count: int
    frame_count: int
    build: Callable[[], tuple[Map, Iterable[Drive | Trajectory]]]
    """Returns the map, and the trajectories to build its lanes from."""
    add_lanes: Callable[[Map, Iterable[Drive | Trajectory]], Map] | None = None
    """Replaces the plain lane builder."""
    record_export: Callable[[Map, Path], Map] | None = None
    """Receives the finished map and its output path, and returns the map to write."""


@dataclass(frozen=True)
class MapExporter:
    """Writes one map to the file ``out``, or any number as ``<name>.json`` to the directory ``out``."""

    out: Path
    lanes: bool = False
    crs: str | None = None
    origin: Origin | None = None

    def __post_init__(self) -> None:
        """Report a missing extra or an unusable output before any long work."""
        if is_map_file(self.out):
            get_export_format(self.out)
            check_map_output(self.out, is_merged=True)
        else:
            check_writable(self.out, is_directory=True)

    def resolve_paths(self, maps: Mapping[str, PendingMap]) -> dict[str, Path]:
        """Return the output path of each named map, or raise ``InputError`` if one cannot be written there."""
        if is_map_file(self.out):
            check_single_site(maps)
            paths = dict.fromkeys(maps, self.out)
        else:
            paths = {name: self.out / f"{encode_file_stem(name)}.json" for name in maps}
        for name, path in paths.items():
            if export_format := get_export_format(path):
                empty_map = self._georeference_map(maps[name].empty_map)
                check_reference(empty_map, export_format)
                if export_format is LANELET2 and empty_map.reference:
                    find_shared_origin_m(path, empty_map.reference)  # Raises if another map needs another origin.
            check_map_output(path, is_merged=True)
        return paths

    def write_maps(self, maps: Mapping[str, PendingMap], start_time_s: float, progress: Progress) -> MergeSummary:
        """Build each map and write it atomically. ``start_time_s`` is a value of ``time.perf_counter``."""
        paths = self.resolve_paths(maps)
        element_count = 0
        lane_count = 0
        length_m = 0.0
        dropped = Counter[str]()
        timestamp_faults = Counter[str]()
        alignments: list[Alignment] = []
        findings: list[DriveFinding] = []
        histories = {}
        for name in progress(maps, "Merging", len(maps)):
            map_ = self._build_map(maps[name], paths[name])
            write_map(map_, paths[name])
            element_count += len(map_.elements)
            lane_count += len(map_.lanes)
            length_m += map_.length_m
            dropped.update(map_.dropped)
            timestamp_faults.update(map_.timestamp_faults)
            alignments += map_.alignments
            findings += map_.findings
            if map_.history is not None:
                histories[name] = map_.history
        return MergeSummary(
            paths=tuple(paths.values()),
            drives=sum(pending.drive_count for pending in maps.values()),
            frames=sum(pending.frame_count for pending in maps.values()),
            elements=element_count,
            length_m=length_m,
            dropped=dict(dropped),
            elapsed_s=time.perf_counter() - start_time_s,
            lanes=lane_count,
            alignments=tuple(alignments),
            findings=tuple(sorted(findings, key=lambda finding: finding.drive)),
            histories=histories,
            timestamp_faults=dict(timestamp_faults),
        )

    def _build_map(self, pending: PendingMap, path: Path) -> Map:
        map_, trajectories = pending.build()
        map_ = self._georeference_map(replace(map_, reference=pending.empty_map.reference))
        export_format = get_export_format(path)
        if self.lanes or (export_format and export_format.needs_lanes):
            from laneweave.lanes.pipeline import add_lanes  # Slow to import.

            map_ = (pending.add_lanes or add_lanes)(map_, trajectories)
        return pending.record_export(map_, path) if pending.record_export else map_

    def _georeference_map(self, map_: Map) -> Map:
        return georeference(map_, crs=self.crs, origin=self.origin)
