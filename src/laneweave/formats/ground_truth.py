"""Ground truth maps from Argoverse 2, nuScenes, Lanelet2 or laneweave, with the format detected from the content."""

from pathlib import Path
from urllib.parse import unquote

import msgspec

from laneweave.formats.datasets.argoverse2.logs import ARCHIVE_PATTERN
from laneweave.formats.datasets.argoverse2.map_archive import (
    RASTER_TRANSFORM_INFIX,
    parse_archive_layers,
    parse_log_id,
    parse_map_archive,
)
from laneweave.formats.datasets.map_layers import MapLayers
from laneweave.formats.datasets.nuscenes.map_expansion import parse_expansion_layers, parse_map_expansion
from laneweave.formats.maps.dispatch import EXPORT_FORMATS, list_files_with_suffix, list_map_files, read_map
from laneweave.formats.maps.map_json import parse_lane_graph, parse_map
from laneweave.formats.parsing.file_errors import translate_read_errors
from laneweave.model import Map, World
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress

_EXPECTED_FORMATS = "an Argoverse 2 map archive, a nuScenes map expansion file, a Lanelet2 .osm file or a laneweave map"
_ARCHIVE_KEY = "lane_segments"
_EXPANSION_KEYS = {"node", "polygon"}
_DATASET_PATTERNS = (
    "maps/expansion/*.json",
    f"map/{ARCHIVE_PATTERN}",
    f"*/{ARCHIVE_PATTERN}",
    f"*/map/{ARCHIVE_PATTERN}",
)


def read_world(path: PathLike) -> World:
    """Read a ground truth map with its lanes and recorded drives, from a file or a directory with exactly one map."""
    first, *others = find_truth_files(Path(path)).values()
    if others:
        raise InputError(f"{path} contains {len(others) + 1} truth maps: specify one, such as {first}")
    return _read_file(first)


def read_worlds(path: PathLike, *, progress: Progress = skip_progress) -> dict[str, World]:
    """Read the maps of ``read_truths``, under the same names, with their lanes and recorded drives."""
    files = find_truth_files(Path(path))
    return {name: _read_file(file) for name, file in progress(files.items(), "Reading maps", len(files))}


def read_truths(path: PathLike, *, progress: Progress = skip_progress) -> dict[str, Map]:
    """Read a file, or every ground truth map in a directory, keyed by Argoverse 2 log id or else by file stem."""
    files = find_truth_files(Path(path))
    return {name: _read_file(file).truth for name, file in progress(files.items(), "Reading truth", len(files))}


def read_map_layers(path: Path) -> MapLayers:
    """Read the records of a nuScenes map expansion file or an Argoverse 2 map archive, for a paper's protocol."""
    with translate_read_errors(path, "truth map"):
        text = "" if path.suffix.lower() in EXPORT_FORMATS else path.read_text(encoding="utf-8-sig")
        keys = _decode_keys(text) if text.lstrip().startswith("{") else set()
        if _ARCHIVE_KEY in keys:
            return parse_archive_layers(text)
        if keys >= _EXPANSION_KEYS:
            return parse_expansion_layers(text)
        raise InputError(
            "protocol (--protocol) needs a nuScenes map expansion file or an Argoverse 2 map archive as the truth: "
            "pass the dataset's maps, or omit the protocol"
        )


def find_truth_files(path: Path) -> dict[str, Path]:
    """Return by name the files that ``read_truths`` would read. There is at least one."""
    if not path.is_dir():
        return {_parse_map_name(path): path}
    candidates = {file for pattern in _DATASET_PATTERNS for file in path.glob(pattern) if not file.name.startswith(".")}
    candidates.update(list_files_with_suffix(path, ".json", ".osm"))
    files: dict[str, Path] = {}
    for file in sorted(candidates) or list_map_files(path):
        name = _parse_map_name(file)
        if RASTER_TRANSFORM_INFIX not in file.name and files.setdefault(name, file) != file:
            raise InputError(f"{files[name]} and {file} are both named {name!r}: remove one")
    if not files:
        raise InputError(f"found no truth map in {path}: expected {_EXPECTED_FORMATS}")
    return files


class LazyTruthMap:
    """A callable that reads the map at ``path`` on its first call, and caches it. Only the path is pickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._map: Map | None = None

    def __call__(self) -> Map:
        if self._map is None:
            self._map = read_world(self.path).truth
        return self._map

    def __reduce__(self) -> tuple[type[LazyTruthMap], tuple[Path]]:
        return LazyTruthMap, (self.path,)


def _parse_map_name(path: Path) -> str:
    return unquote(parse_log_id(path))  # The inverse of ``encode_file_stem``.


def _read_file(path: Path) -> World:
    # An .osm file is detected by its content, so that it has lanes even if another tool wrote it.
    if path.suffix.lower() in EXPORT_FORMATS.keys() - {".osm"}:
        return _to_world(read_map(path))
    with translate_read_errors(path, "truth map"):
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("<"):
            from laneweave.formats.maps.lanelet2_reader import parse_lanelet2_world

            return parse_lanelet2_world(text, path)
        keys = _decode_keys(text)
        if _ARCHIVE_KEY in keys:
            return parse_map_archive(text, path)
        if keys >= _EXPANSION_KEYS:
            return parse_map_expansion(text, path)
        if "lanes" in keys and "elements" not in keys:
            return parse_lane_graph(text)
        if keys & {"elements", "features", "format_version"}:
            return _to_world(parse_map(text))
        raise InputError(f"not a truth map: expected {_EXPECTED_FORMATS}")


def _decode_keys(text: str) -> set[str]:
    return set(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))


def _to_world(map_: Map) -> World:
    return World(map_, map_.lanes)
