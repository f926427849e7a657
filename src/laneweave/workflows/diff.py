"""Comparing two maps, and writing the differences as JSON, an HTML page or a PNG image."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import msgspec
import numpy as np

from laneweave.fleet.map_diff import Difference, compare_maps
from laneweave.formats.detections.discovery import to_paths
from laneweave.formats.maps.dispatch import read_map
from laneweave.georeferencing.maps import reproject
from laneweave.model import Drive, Map, Window
from laneweave.model.window import parse_window
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_inputs_preserved, write_atomically
from laneweave.runtime.overwrite import check_signature

_JSON_SIGNATURE = rb'\{"site":(null|"([^"\\]|\\.)*"),"reference":(null|\{.*?\}),"changes":\['


class Differences(list[Difference]):
    """The differences between two maps, longest first."""

    dropped: Mapping[str, int]
    """The number of differences that are not listed, and of the input that the readers left out, by reason."""


def diff(
    old: Map | PathLike,
    new: Map | PathLike,
    out: PathLike | Iterable[PathLike] = (),
    *,
    unconfirmed: bool = False,
    drives: Drive | Iterable[Drive] | None = None,
    window: Window | str | None = None,
) -> Differences:
    """Return what was added, removed and moved between ``old`` and ``new``, in the coordinate frame of ``new``.

    Args:
        out: Files to write the result to: ``.json`` as data, and ``.html`` or ``.png`` as overlays on the new map.
        unconfirmed: Keep the differences that the new map's history does not confirm.
        drives: Compare only what these drives could have detected. Poses in metres are in the frame of ``new``.
        window: The perception range of ``drives``, as in ``merge``.
    """
    output_paths = to_paths(out)
    for path in output_paths:
        if path.suffix.lower() not in (".json", ".html", ".png"):
            raise InputError(f"out (-o) must have the suffix .json, .html or .png, got {path}")
    check_inputs_preserved((source for source in (old, new) if not isinstance(source, Map)), output_paths)
    for path in output_paths:
        _check_output(path)
    old_map = old if isinstance(old, Map) else read_map(old)
    new_map = new if isinstance(new, Map) else read_map(new)
    dropped = Counter[str]()
    for source, map_ in ((old, old_map), (new, new_map)):
        dropped.update({} if map_ is source else map_.dropped)
    is_observed = None
    if drives is not None:
        from laneweave.fleet.prior.coverage import create_visibility_test  # Slow to import.
        from laneweave.fleet.prior.frames import select_map_drives

        map_drives = select_map_drives([drives] if isinstance(drives, Drive) else list(drives), new_map)
        dropped += sum((Counter(drive.dropped) for drive in map_drives), Counter[str]())
        is_observed = create_visibility_test(map_drives, parse_window(window))
    old_map = reproject(old_map, new_map.reference)
    differences, unlisted_counts = compare_maps(old_map, new_map, unconfirmed=unconfirmed, is_observed=is_observed)
    for path in output_paths:
        if path.suffix.lower() == ".json":
            _write_json(differences, new_map, path)
        else:
            _write_view(differences, new_map, path)
    result = Differences(differences)
    result.dropped = dict(dropped + Counter(unlisted_counts))
    return result


def _check_output(path: Path) -> None:
    if path.suffix.lower() == ".json":
        check_signature(path, _JSON_SIGNATURE, "a list of differences")
    else:
        from laneweave.visualization.overwrite import check_view_output  # Slow to import.

        check_view_output(path)


def _write_json(differences: Sequence[Difference], map_: Map, path: Path) -> None:
    changes = list(map(asdict, differences))
    document = {"site": map_.site, "reference": map_.reference, "changes": changes}
    write_atomically(path, msgspec.json.encode(document, enc_hook=np.ndarray.tolist) + b"\n")


def _write_view(differences: Sequence[Difference], map_: Map, path: Path) -> None:
    # Slow to import.
    from laneweave.workflows.change_overlays import build_change_overlays
    from laneweave.workflows.view import view

    view(map_, path, overlays=build_change_overlays(differences))
