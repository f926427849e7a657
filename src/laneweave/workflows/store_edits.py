"""A store's exports and their edits: recording an export, and comparing an edited file with that record."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from laneweave.editing.comparison import Comparison, compare_maps
from laneweave.editing.conflicts import count_passes
from laneweave.editing.history import select_new_edits
from laneweave.editing.lane_edits import apply_lane_edits
from laneweave.editing.records import Edit, encode_edit
from laneweave.formats.maps.dispatch import MAP_SUFFIXES, get_export_format, read_map, write_map
from laneweave.formats.maps.map_json import encode_map, parse_map
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.georeferencing.maps import reproject
from laneweave.model import Drive, Map, MapElement, Trajectory
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.text import format_names
from laneweave.store.catalog import Catalog
from laneweave.store.edited_site import EditedSite, read_edits
from laneweave.store.export_records import (
    compute_map_digest,
    is_store_writable,
    list_export_digests,
    read_export_record,
    write_export_record,
)
from laneweave.store.map_assembly import iterate_trajectories
from laneweave.store.tile_merge import IDS_PER_TILE_MERGE
from laneweave.workflows.export import PendingMap

_REMEDY = "export the store again, and edit that file"


@dataclass(frozen=True)
class EditSummary:
    """The result of ``MapStore.apply_edits``."""

    edits: tuple[Edit, ...]
    """The new edits. Their ids are 0 after a dry run."""
    repeated: int
    """The number of the file's edits that were already recorded."""
    replaced: tuple[Edit, ...]
    """Earlier additions from the same export that the file has since adjusted, and that are reverted."""
    uncovered: int
    """The number of elements and lanes that a crop or a filter left out of the file."""
    dropped: Mapping[str, int]
    """Counts of what was left out of the file, by reason."""


class _Baseline(NamedTuple):
    """A map that the edited file may have come from."""

    map_: Map
    digest: str
    unseen_count: int = 0
    """The number of elements that were left out because they may be newer than the file."""


def build_edited_maps(catalog: Catalog) -> dict[str, PendingMap]:
    """Return each site's edited map for an exporter, which then records what it writes."""
    references = catalog.get_references()

    @lru_cache(maxsize=1)  # One site is in memory at a time.
    def open_site(site: str) -> EditedSite:
        return EditedSite(catalog, site)

    def build_pending_map(site: str, drive_count: int, frame_count: int) -> PendingMap:
        def build_map() -> tuple[Map, Iterator[Trajectory]]:
            return open_site(site).build_map(), iterate_trajectories(catalog, site)

        def add_lanes(map_: Map, trajectories: Iterable[Drive | Trajectory]) -> Map:
            return open_site(site).add_lanes(map_, trajectories, saves_ids=True)

        def record_export(map_: Map, path: Path) -> Map:
            export_format = get_export_format(path)
            if export_format and not export_format.is_readable:
                return map_
            is_writable = is_store_writable(catalog.root)
            digest = write_export_record(catalog.root, site, map_) if is_writable else compute_map_digest(map_)
            return replace(map_, export_id=f"{digest}{path.suffix.lower()}")

        empty_map = Map([], site, reference=references[site])
        return PendingMap(empty_map, drive_count, frame_count, build_map, add_lanes, record_export)

    return {row.site: build_pending_map(*row) for row in catalog.list_sites()}


def record_edits(catalog: Catalog, comparison: Comparison, *, dry_run: bool) -> EditSummary:
    """Insert the edits that are not recorded yet, in one transaction."""
    recorded = read_edits(catalog, comparison.edits[0].site) if comparison.edits else []
    edits, replaced = select_new_edits(comparison.edits, recorded)
    if not dry_run:
        catalog.delete_edits(edit.id for edit in replaced)
        edits = [replace(edit, id=catalog.insert_edit(edit.site, encode_edit(edit))) for edit in edits]
        catalog.commit_changes()
    repeated_count = len(comparison.edits) - len(edits)
    return EditSummary(tuple(edits), repeated_count, tuple(replaced), comparison.uncovered_count, comparison.dropped)


def find_edits(catalog: Catalog, source: Map | Path, site: str | None, *, is_whole: bool) -> Comparison:
    """Return the edits in ``source``, with all of their fields but the id."""
    edited, incomplete_error = (source, None) if isinstance(source, Map) else _read_edited_map(source)
    suffix = ".json" if isinstance(source, Map) else source.suffix.lower()
    with prefix_errors("the edited map" if isinstance(source, Map) else str(source)):
        if not (edited.elements or edited.lanes):
            raise InputError("it has no elements and no lanes")
        site = _select_site(catalog, edited, site)
        candidates = [
            (baseline, _compare_with_baseline(baseline, edited, suffix, is_whole))
            for baseline in _list_baselines(catalog, site, edited)
        ]
        # Of several possible exports, the one that implies the fewest edits never turns an update into an edit.
        baseline, comparison = min(candidates, key=lambda candidate: len(candidate[1].edits))
        edits = comparison.edits
        uncovered_count = comparison.uncovered_count + baseline.unseen_count
        if incomplete_error:  # The skipped lanes cannot be told from deleted ones.
            edits = [edit for edit in edits if (edit.kind, edit.target) != ("deleted", "lane")]
            uncovered_count += len(comparison.edits) - len(edits)
        _check_lane_edits(baseline.map_, edits)
    if incomplete_error and not comparison.uncovered_count:
        raise incomplete_error
    pass_counts = count_passes(edits, iterate_trajectories(catalog, site))
    name = "" if isinstance(source, Map) else source.name
    now = datetime.now(UTC).isoformat(timespec="seconds")
    edits = [
        replace(edit, site=site, export_id=baseline.digest, source=name, recorded_at=now, pass_count=pass_count)
        for edit, pass_count in zip(edits, pass_counts, strict=True)
    ]
    return Comparison(edits, uncovered_count, comparison.dropped)


def _read_edited_map(path: Path) -> tuple[Map, InputError | None]:
    """Read a map. If it has incomplete lanes, also return the error that applies unless the file was cropped."""
    if path.is_dir() or path.suffix.lower() not in MAP_SUFFIXES:
        raise InputError(f"edited_map must be one map file that `store export` wrote, got {path}")
    map_ = read_map(path, is_partial=True)
    if map_.dropped.get(DropReason.INCOMPLETE_LANES):
        try:
            return read_map(path), None
        except InputError as error:
            return map_, error
    return map_, None


def _select_site(catalog: Catalog, edited: Map, site: str | None) -> str:
    sites = list(catalog.get_references())
    if site is not None and edited.site in sites and edited.site != site:
        raise InputError(f"it is a map of the site {edited.site!r}, got site (--site) {site!r}")
    digest = (edited.export_id or "").partition(".")[0]
    exported_sites = [name for name in sites if digest and digest in list_export_digests(catalog.root, name)]
    site = site or next(iter(exported_sites), edited.site) or (sites[0] if len(sites) == 1 else None)
    if site is None or site not in sites:
        raise InputError(
            f"its site, or site (--site), must be one of the store's ({format_names(sites) or 'none'}), got {site!r}"
        )
    return site


def _list_baselines(catalog: Catalog, site: str, edited: Map) -> list[_Baseline]:
    """Return the export that ``edited`` names. If it names none, return those that its elements may come from."""
    digests = list_export_digests(catalog.root, site)
    digest = (edited.export_id or "").partition(".")[0]
    if digest in digests:
        return [_Baseline(read_export_record(catalog.root, site, digest), digest)]
    if digest:  # A read-only store records no export.
        present = [baseline for baseline in _iterate_present_maps(catalog, site, edited) if baseline.digest == digest]
        if not present:
            raise InputError(
                f"the store has no record of the export {digest[:40]!r}, so "
                f"edits cannot be told from later updates: check that the file comes from this store, or {_REMEDY}"
            )
        return present
    records = (_Baseline(read_export_record(catalog.root, site, digest), digest) for digest in digests)
    baselines = [baseline for baseline in records if _may_be_source(baseline.map_, edited)]
    baselines += [
        _omit_newer_elements(baseline, edited)
        for baseline in _iterate_present_maps(catalog, site, edited)
        if baseline.digest not in digests and _may_be_source(baseline.map_, edited)
    ]
    if not baselines:
        raise InputError(
            "it has no export_id, and matches neither the store's map nor a recorded export, so edits cannot be told "
            f"from later updates: {_REMEDY}"
        )
    return baselines


def _iterate_present_maps(catalog: Catalog, site: str, edited: Map) -> Iterator[_Baseline]:
    """Yield the store's map without its edits, which may be newer than ``edited``, and then with them."""
    for has_edits in (False, True) if catalog.list_edits(site) else (False,):
        edited_site = EditedSite(catalog, site, has_edits=has_edits)
        map_ = edited_site.build_map_with_lanes() if edited.lanes else edited_site.build_map()
        map_ = replace(map_, reference=map_.reference or edited.reference)
        yield _Baseline(parse_map(b"".join(encode_map(map_)).decode()), compute_map_digest(map_))


def _omit_newer_elements(baseline: _Baseline, edited: Map) -> _Baseline:
    """Leave out the elements of the tile merges that came after all those that ``edited`` has elements of."""
    ids = {str(element.id) for element in edited.elements}
    merge_numbers = [int(element.id or 0) // IDS_PER_TILE_MERGE for element in baseline.map_.elements]
    numbered = list(zip(merge_numbers, baseline.map_.elements, strict=True))
    last_number = max((number for number, element in numbered if str(element.id) in ids), default=0)
    elements = [element for number, element in numbered if number <= last_number]
    return _Baseline(replace(baseline.map_, elements=elements), baseline.digest, len(numbered) - len(elements))


def _may_be_source(map_: Map, edited: Map) -> bool:
    """Return whether ``map_`` has the evidence of all merged elements of ``edited``, and most of its lanes."""

    def get_evidence(element: MapElement) -> tuple[object, ...]:
        return element.frames, element.drives, round(element.score, 4), round(element.uncertainty_m or 0.0, 4)

    merged = [element for element in edited.elements if element.frames is not None and element.id is not None]
    lane_keys = {(str(lane.id), lane.drives, len(lane.left.points_m)) for lane in map_.lanes}
    lane_count = sum((str(lane.id), lane.drives, len(lane.left.points_m)) in lane_keys for lane in edited.lanes)
    has_evidence = set(map(get_evidence, map_.elements)).issuperset(map(get_evidence, merged))
    return bool(merged or lane_count) and has_evidence and 2 * lane_count >= len(edited.lanes)


def _compare_with_baseline(baseline: _Baseline, edited: Map, suffix: str, is_whole: bool) -> Comparison:
    original = baseline.map_
    if not original.lanes and any(lane.drives for lane in edited.lanes):
        raise InputError("its lanes are not the store's: edit an export that was written with lanes (--lanes)")
    exported = original
    with TemporaryDirectory() as directory:
        for number, export_suffix in enumerate(_iterate_suffixes(edited.export_id, suffix)):
            path = Path(directory, str(number), f"map{export_suffix}")
            write_map(replace(exported, reference=exported.reference or edited.reference), path)
            exported = read_map(path)
    return compare_maps(original, exported, reproject(edited, original.reference), is_whole=is_whole)


def _iterate_suffixes(export_id: str | None, file_suffix: str) -> Iterator[str]:
    """Yield the suffix of each format other than JSON that the file went through: the export's, then its own."""
    for suffix in dict.fromkeys((Path(export_id or "").suffix, file_suffix)):
        if (export_format := get_export_format(f"map{suffix}")) and export_format.is_readable:
            yield suffix


def _check_lane_edits(original: Map, edits: list[Edit]) -> None:
    """Raise ``InputError`` if a link cannot be made or removed even in the export that was edited."""
    numbered = [replace(edit, id=number) for number, edit in enumerate(edits, 1) if edit.target != "element"]
    if numbered and (link_errors := apply_lane_edits(original, numbered).link_errors):
        number, message = min(link_errors.items())
        raise InputError(f"cannot record the {edits[number - 1].description}, and recorded nothing: {message}")
