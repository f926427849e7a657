"""``merge_files`` with a prior map: read the map, update it from the drives, and write the result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from laneweave.engines.base import MergeEngine
from laneweave.fleet.pipeline import DEFAULT_PRIOR_SITE, MergeConfig, merge_drives
from laneweave.fleet.prior.frames import load_prior, select_map_drives
from laneweave.fleet.prior.report import UpdatedMap
from laneweave.fleet.screening.pipeline import screen_drives
from laneweave.formats.maps.dispatch import LANELET2, check_map_target, get_export_format, is_map_file, write_map
from laneweave.formats.maps.lanelet2_source import is_foreign_map, omit_preserved_counts
from laneweave.model import Drive, Map, Reference
from laneweave.runtime.filesystem import PathLike, check_inputs_preserved, check_writable, encode_file_stem
from laneweave.workflows.export import MergeSummary


def update_map_file(
    prior: Map | PathLike,
    read_input: Callable[[], list[Drive]],
    out: Path,
    config: MergeConfig,
    engine: MergeEngine,
    *,
    reference: Reference | None,
    lanes: bool,
) -> MergeSummary:
    """Update ``prior`` from the drives that ``read_input`` returns, and write the result to or into ``out``.

    Args:
        reference: The frame of poses in metres, which is also that of a prior without a georeference.
    """
    start_time_s = time.perf_counter()
    prior_map = load_prior(prior)
    prior_map = replace(prior_map, reference=prior_map.reference or reference)
    if not is_map_file(out):
        check_writable(out, is_directory=True)
        out = out / f"{encode_file_stem(prior_map.site or DEFAULT_PRIOR_SITE)}.json"
    check_inputs_preserved([] if isinstance(prior, Map) else [Path(prior).expanduser()], [out])
    check_map_target(prior_map, out)
    drives, findings = screen_drives(
        select_map_drives(read_input(), prior_map, reference), correct_time_offset=config.align
    )
    map_, merged_drives = merge_drives(drives, None, config, engine, prior_map)
    summary = _write_update(map_, merged_drives, out, lanes=lanes, start_time_s=start_time_s)
    return replace(summary, findings=tuple(findings))


def _write_update(map_: Map, drives: Sequence[Drive], path: Path, *, lanes: bool, start_time_s: float) -> MergeSummary:
    """Write the result of a merge with a prior map, whose ``drives`` have their corrected poses.

    Lanes are built, if ``lanes`` or the format asks for them, only for a map that has none.
    """
    assert isinstance(map_, UpdatedMap)
    report = map_.update
    export_format = get_export_format(path)
    if not map_.lanes and (lanes or (export_format and export_format.needs_lanes and not is_foreign_map(map_))):
        from laneweave.lanes.pipeline import add_lanes  # Slow to import.

        map_ = add_lanes(map_, drives)
    write_map(map_, path)
    histories = {}
    if map_.history is not None:
        histories[str(map_.site)] = replace(
            map_.history,
            revisions=[change for change in report.changes if not change.doubt],
            suspected_changes=[change for change in report.changes if change.doubt],
        )
    return MergeSummary(
        paths=(path,),
        drives=len(drives),
        frames=sum(map(len, drives)),
        elements=len(map_.elements),
        length_m=map_.length_m,
        dropped=(omit_preserved_counts(map_) if export_format is LANELET2 else map_).dropped,
        elapsed_s=time.perf_counter() - start_time_s,
        lanes=len(map_.lanes),
        alignments=map_.alignments,
        histories=histories,
        update=report,
    )
