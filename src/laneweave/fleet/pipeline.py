"""The merge of one site: align poses, select traversals, run the engine, apply changes, and assemble the map.

``merge`` does this in memory. A map store calls ``merge_area`` for each tile and ``assemble_map`` for each site.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from laneweave.association.drive_subset import DriveStatistics, DriveSubset, GridOrigin, build_drive_subsets
from laneweave.association.pipeline import build_evidence
from laneweave.engines.base import EngineConfig, MergeEngine, MergeResult
from laneweave.engines.factory import Model, create_engine
from laneweave.fleet.alignment.segments import has_revisit
from laneweave.fleet.duplicates import drop_duplicate_drives, flag_duplicate_frames
from laneweave.fleet.history import build_history, count_timestamp_faults
from laneweave.fleet.screening.pipeline import screen_drives
from laneweave.fleet.selection import select_frame_indices
from laneweave.fleet.unlocated_crossings import drop_unlocated_crossings
from laneweave.model import Drive, Frame, Map, MapElement, Reference, Window
from laneweave.model.arrays import Bools
from laneweave.model.drop_reasons import DropReason
from laneweave.model.map import Alignment, Revision
from laneweave.model.sites import get_common_site
from laneweave.model.window import parse_window
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

if TYPE_CHECKING:
    from laneweave.fleet.alignment.correction import PoseCorrection

DEFAULT_PASSES = 16
MIN_PASSES = 6
"""With fewer, change detection could not compare the newest passes with older ones."""
MAX_PASSES = 10**6
DEFAULT_PRIOR_SITE = "map"
"""Of the update of a map that names no site, from drives that name none either."""


@dataclass(frozen=True)
class MergeConfig:
    """The parameters of ``merge`` that determine a map. Map stores persist these field names."""

    engine: str = "learned"
    model: str | None = None
    """An absolute path."""
    window: Window | None = None
    align: bool = True
    passes: int = DEFAULT_PASSES

    def __post_init__(self) -> None:
        if not isinstance(self.passes, Integral) or (self.passes and not MIN_PASSES <= self.passes <= MAX_PASSES):
            raise InputError(
                f"passes (--passes) must be 0 (no limit) or an integer from {MIN_PASSES} to {MAX_PASSES:,}, "
                f"got {self.passes!r}"
            )

    @property
    def engine_config(self) -> EngineConfig:
        return EngineConfig(self.engine, self.model)

    def needs_alignment(self, drive_count: int) -> bool:
        """Return whether to solve a pose graph for ``drive_count`` drives. One drive has nothing to be aligned to."""
        return self.align and drive_count > 1


def merge(
    drives: Drive | Iterable[Drive] | Iterable[Frame],
    *,
    site: str | None = None,
    window: Window | str | None = None,
    engine: str = "learned",
    model: PathLike | Model | None = None,
    align: bool = True,
    passes: int = DEFAULT_PASSES,
    prior: Map | PathLike | None = None,
) -> Map:
    """Merge the drives of one site into one map.

    Args:
        drives: One drive, several, or the frames of one. Their order does not matter.
        site: The site of drives that name none. Several such drives need it, as they may not share a coordinate frame.
        window: The detector's perception range, such as ``"60x30"``. By default it is estimated for each drive.
        engine: ``learned``, ``geometric`` for fixed rules instead of the networks, or ``llm`` for MapMergeLLM.
        model: A file from ``train_merger`` or a directory from ``train_llm``, instead of the default weights.
        align: Whether to correct the drives' poses from the lines that they share.
        passes: The maximum number of passes to use in each 32 m cell, or 0 for no limit.
        prior: A map, or its file, to update: the result is an ``UpdatedMap`` with its site, frame, ids and order.

    Returns:
        The map, with its elements by descending score. ``Map.dropped`` counts the input that is not in it.
    """
    config = MergeConfig(engine, None, parse_window(window), align, passes)
    merge_engine = create_engine(engine, model)
    sorted_drives = _to_sorted_drives(drives)
    if prior is not None:
        from laneweave.fleet.prior.frames import load_prior, select_map_drives  # Slow to import.

        prior = load_prior(prior)
        sorted_drives = select_map_drives(sorted_drives, prior)
    accepted_drives, findings = screen_drives(sorted_drives, correct_time_offset=align)
    map_, _ = merge_drives(accepted_drives, site, config, merge_engine, prior)
    return replace(map_, findings=tuple(findings))


def merge_drives(
    drives: Sequence[Drive],
    default_site: str | None,
    config: MergeConfig,
    engine: MergeEngine,
    prior: Map | None = None,
) -> tuple[Map, list[Drive]]:
    """Merge ``drives``, which are sorted by name. Return the map, and its drives with their corrected poses."""
    site = get_common_site(drives, default_site or (None if prior is None else DEFAULT_PRIOR_SITE))
    distinct_drives = drop_duplicate_drives(drives) if len(drives) > 1 else drives
    full_drives = build_drive_subsets(distinct_drives, config.window)
    corrections: Sequence[PoseCorrection | None] = [None] * len(full_drives)
    alignments: list[Alignment] = []
    if prior is not None and config.align:
        from laneweave.fleet.prior.alignment import align_to_prior  # Slow to import.

        corrections, alignments = align_to_prior(full_drives, prior, site)
    elif config.needs_alignment(len(full_drives)) or (config.align and has_revisit(full_drives[0].drive)):
        from laneweave.fleet.alignment.pipeline import align_drives  # SciPy would double the run time for one drive.

        corrections, alignments = align_drives(full_drives, site)
    frame_indices, unselected_counts = select_frame_indices(full_drives, corrections, config.passes)
    selected = [i for i, indices in enumerate(frame_indices) if len(indices)]
    result = merge_area(
        [full_drives[i].select_frames(frame_indices[i]) for i in selected],
        GridOrigin.from_subset(full_drives[0]),
        engine,
        [corrections[i] for i in selected],
    )
    map_ = assemble_map(
        site,
        result.elements,
        dropped_counts=[
            {DropReason.DUPLICATE_DRIVES: len(drives) - len(distinct_drives)},
            unselected_counts,
            *(subset.count_dropped() for subset in full_drives),
            {reason: len(positions_m) for reason, positions_m in result.dropped_positions_m.items()},
        ],
        drive_statistics=[subset.statistics for subset in full_drives],
        revisions=result.revisions,
        alignments=alignments,
    )
    if prior is not None:
        from laneweave.fleet.prior.pipeline import update_prior  # Slow to import.

        subsets = [_correct_subset(full_drives[i].select_frames(frame_indices[i]), corrections[i]) for i in selected]
        map_ = update_prior(prior, map_, subsets)
    return map_, [
        _correct_subset(subset, correction).drive
        for subset, correction in zip(full_drives, corrections, strict=True)
        if not (correction and correction.is_refused)
    ]


def merge_area(
    subsets: Sequence[DriveSubset],
    grid_origin: GridOrigin,
    engine: MergeEngine,
    corrections: Sequence[PoseCorrection | None] | None = None,
) -> MergeResult:
    """Merge the selected frames of a site or tile. Where the road changed, the newer passes prevail.

    Args:
        corrections: For each of ``subsets``, the correction to apply to its poses. By default, none.
    """
    corrections = corrections or [None] * len(subsets)
    corrected_subsets = list(map(_correct_subset, subsets, corrections, strict=True))
    if len(subsets) == 1:
        result = _merge_lines_and_points(corrected_subsets, grid_origin, engine)
    else:
        result = _merge_distinct_frames(corrected_subsets, flag_duplicate_frames(subsets), grid_origin, engine)
    unlocated_masks = [
        correction.flag_unlocated(subset.positions_m, subset.drive.timestamps_ns)
        if correction
        else np.zeros(len(subset.drive), bool)
        for subset, correction in zip(subsets, corrections, strict=True)
    ]
    return drop_unlocated_crossings(result, corrected_subsets, unlocated_masks)


def _merge_distinct_frames(
    subsets: Sequence[DriveSubset], duplicate_masks: Sequence[Bools], grid_origin: GridOrigin, engine: MergeEngine
) -> MergeResult:
    distinct_subsets = [
        subset.select_frames(np.flatnonzero(~is_duplicate))
        for subset, is_duplicate in zip(subsets, duplicate_masks, strict=True)
        if not is_duplicate.all()
    ]
    result = _merge_lines_and_points(distinct_subsets, grid_origin, engine)
    duplicates_m = np.vstack([subset.positions_m for subset in subsets])[np.concatenate(duplicate_masks)]
    return result._replace(dropped_positions_m=result.dropped_positions_m | {DropReason.DUPLICATE_FRAMES: duplicates_m})


def _correct_subset(subset: DriveSubset, correction: PoseCorrection | None) -> DriveSubset:
    if correction is None:
        return subset
    misfit_mask = correction.flag_misfits(subset.positions_m, subset.drive.timestamps_ns)
    return replace(correction.correct_subset(subset), misfit_mask=misfit_mask)


def _merge_lines_and_points(
    subsets: Sequence[DriveSubset], grid_origin: GridOrigin, engine: MergeEngine
) -> MergeResult:
    result = _merge_with_changes(subsets, grid_origin, engine)
    if all(subset.drive.point_detections is None for subset in subsets):
        return result
    from laneweave.fleet.point_elements import add_point_elements  # SciPy would double the run time for one drive.

    return add_point_elements(result, subsets, grid_origin)


def _merge_with_changes(subsets: Sequence[DriveSubset], grid_origin: GridOrigin, engine: MergeEngine) -> MergeResult:
    if sum(bool(subset.statistics.period_ns) for subset in subsets) < 2:
        return engine.merge_subsets(subsets, grid_origin)
    # SciPy would double the run time for one drive.
    from laneweave.fleet.attribute_changes import revise_attributes
    from laneweave.fleet.change_detection import detect_changes
    from laneweave.fleet.patching import apply_changes

    evidence = build_evidence(subsets, grid_origin)
    changes = detect_changes(subsets, evidence)
    result = engine.merge_subsets(subsets, grid_origin, evidence)
    elements = apply_changes(
        result.elements, changes, subsets, lambda valid: engine.merge_subsets(valid, grid_origin).elements
    )
    elements, revisions = revise_attributes(elements, subsets, evidence.observations)
    revisions += [change.revision for change in changes]
    elements.sort(key=lambda element: -element.score)
    return MergeResult(
        [replace(element, id=index) for index, element in enumerate(elements)],
        result.dropped_positions_m,
        [replace(revision, positions_m=revision.positions_m.round(1)) for revision in revisions],
    )


def assemble_map(
    site: str,
    elements: Sequence[MapElement],
    *,
    dropped_counts: Iterable[Mapping[str, int]],
    drive_statistics: Iterable[DriveStatistics],
    revisions: Sequence[Revision],
    alignments: Iterable[Alignment],
    reference: Reference | None = None,
) -> Map:
    """Build a site's map, with the sum of ``dropped_counts``. It has a history if several drives are dated."""
    dropped = Counter[str]()
    for counts in dropped_counts:
        dropped += Counter(counts)
    drive_statistics = list(drive_statistics)
    return Map(
        elements,
        site,
        dropped=dict(dropped),
        reference=reference,
        history=build_history(drive_statistics, revisions),
        alignments=tuple(alignments),
        timestamp_faults=count_timestamp_faults(drive_statistics),
    )


def resolve_model_path(model: PathLike | None) -> str | None:
    """Return ``model`` as an absolute path, which stays valid in workers and in later runs."""
    return None if model is None else str(Path(model).expanduser().absolute())


def _to_sorted_drives(source: Drive | Iterable[Drive] | Iterable[Frame]) -> list[Drive]:
    items = list(source) if isinstance(source, Iterable) else [source]
    if not items:
        raise InputError("there is nothing to merge: drives must hold at least one Drive or Frame")
    frames = [item for item in items if isinstance(item, Frame)]
    if len(frames) == len(items):
        return [Drive.from_frames(frames)]
    drives = [item for item in items if isinstance(item, Drive)]
    if len(drives) < len(items):
        type_names = ", ".join(sorted({type(item).__name__ for item in items}))
        raise InputError(
            f"drives must be Drive objects or the Frame objects of one drive, got {type_names}: "
            "read files with read_drives first"
        )
    return sorted(drives, key=lambda drive: drive.name)
