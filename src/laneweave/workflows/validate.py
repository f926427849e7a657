"""Validating a map file or a store, and writing the findings as data, as a page or as an image."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from laneweave.evaluation.pairing import DriveSources, load_drives
from laneweave.formats.detections.discovery import to_paths
from laneweave.formats.findings import (
    FINDINGS_SUFFIXES,
    check_findings_output,
    check_findings_reference,
    write_findings,
)
from laneweave.georeferencing.maps import georeference
from laneweave.georeferencing.projection import Origin
from laneweave.model import Drive, Map
from laneweave.model.drop_reasons import DropReason
from laneweave.model.review import Validation
from laneweave.review.geometry_checks import has_usable_points
from laneweave.review.pipeline import validate_map
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_inputs_preserved
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.store.layout import CATALOG_FILE_NAME
from laneweave.workflows.map_inputs import align_drives_to_map, load_single_map, select_drives

_VIEW_SUFFIXES = (".html", ".png")


def validate(
    map_: Map | PathLike,
    out: PathLike | Iterable[PathLike] = (),
    *,
    drives: DriveSources | None = None,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    align: bool = True,
    crs: str | None = None,
    origin: Origin | None = None,
    progress: Progress = skip_progress,
) -> Validation:
    """Return what a reviewer should look at in a map, worst first. No ground truth is needed.

    Args:
        map_: A map, a file in any readable format, or a store's directory. A store is checked with its own drives.
        out: Files to write the findings to: ``.csv``, ``.json`` or ``.geojson``, or ``.html`` or ``.png`` with the map.
        drives: Drives, or paths as for ``read_drives`` with ``poses`` and ``producer``. They add the coverage, and
            their agreement with each element enters its doubt.
        site: The site of drives that name none, and the one to check if a store or directory holds several.
        align: Whether to correct the drives' poses against the map first.
        crs, origin: As in ``georeference``, for a map without a reference.
    """
    output_paths = to_paths(out)
    check_inputs_preserved([] if isinstance(map_, Map) else to_paths(map_), output_paths)
    for path in output_paths:
        _check_output(path)

    def prepare_map(source: Map) -> Map:
        if (crs or origin) and source.reference:
            raise InputError("the map is already georeferenced: omit crs (--crs) and origin (--origin)")
        source = georeference(source, crs=crs, origin=origin)
        for path in output_paths:
            check_findings_reference(path, source.reference)
        return source

    all_drives: list[Drive] = []
    if not isinstance(map_, Map) and (Path(map_).expanduser() / CATALOG_FILE_NAME).exists():
        if drives is not None:
            raise InputError(f"{map_} is a store, which is checked with its own drives: omit drives (--drives)")
        from laneweave.workflows.map_store import MapStore  # Slow to import.

        store = MapStore(map_, progress=progress)
        with store.open_site(site) as (stored_map, stored_drives, edit_conflicts):
            map_ = prepare_map(stored_map)
            validation = validate_map(replace(map_, dropped={}), stored_drives, edit_conflicts)
    else:
        name, map_ = ("", map_) if isinstance(map_, Map) else load_single_map(map_, site)
        map_ = prepare_map(map_)
        if drives is not None:
            all_drives = load_drives(drives, poses=poses, site=site, producer=producer, progress=progress)
        validation = (
            _validate_with_drives(map_, name, all_drives, align, progress) if all_drives else validate_map(map_)
        )
    for path in output_paths:
        if path.suffix.lower() in _VIEW_SUFFIXES:
            _write_view(validation, map_, path)
        else:
            write_findings(validation, path)
    return validation


def _validate_with_drives(map_: Map, name: str, all_drives: list[Drive], align: bool, progress: Progress) -> Validation:
    drives = select_drives(all_drives, name, map_.site)
    aligned = align_drives_to_map(drives, _omit_unusable_elements(map_), align=align)
    validation = validate_map(map_, progress(aligned.drives, "Comparing", len(aligned.drives)))
    if map_.elements and not any(validation.length_by_passes_m[1:]):
        raise InputError(
            "no drive has any element of the map in its window: check that they share one coordinate frame"
        )
    dropped = Counter(map_.dropped) + aligned.count_dropped()
    dropped += Counter({DropReason.DRIVES_OF_OTHER_MAPS: len(all_drives) - len(drives)})
    return replace(validation, dropped=dict(dropped))


def _omit_unusable_elements(map_: Map) -> Map:
    return replace(map_, elements=list(filter(has_usable_points, map_.elements)))


def _check_output(path: Path) -> None:
    if path.suffix.lower() in FINDINGS_SUFFIXES:
        check_findings_output(path)
    elif path.suffix.lower() in _VIEW_SUFFIXES:
        from laneweave.visualization.overwrite import check_view_output  # Slow to import.

        check_view_output(path)
    else:
        raise InputError(f"out (-o) must end in {', '.join(FINDINGS_SUFFIXES + _VIEW_SUFFIXES)}, got {path}")


def _write_view(validation: Validation, map_: Map, path: Path) -> None:
    from laneweave.workflows.view import view  # Slow to import.

    view(_omit_unusable_elements(map_), path, validation=validation)
