"""Updating a prior map: confirm what the new passes saw, apply the road changes, and add the new roads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.change_points import MIN_NEW_OCCASIONS
from laneweave.fleet.map_samples import SAMPLE_SPACING_M
from laneweave.fleet.prior.application import edit_elements, edit_lanes, extend_to_line_ends, generate_ids
from laneweave.fleet.prior.candidates import Candidate
from laneweave.fleet.prior.comparison import Decision, MapComparison, is_road_line
from laneweave.fleet.prior.evidence import CONFIRMED_DISTANCE_M, DETECTED_RATIO, UNDATED_NS
from laneweave.fleet.prior.new_roads import NewRoads, find_new_road_lines, find_new_roads, find_openings
from laneweave.fleet.prior.occasions import is_covered
from laneweave.fleet.prior.report import UpdatedMap, UpdateReport
from laneweave.formats.maps.lanelet2_source import get_current_source
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.line_edits import LineEdit
from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import BOUNDARY, Map, MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.map import History, Revision

TAPER_LENGTH_M = 3.0
MIN_CONFIRMED_LENGTH_M = 10.0
"""A pass counts towards an element if it confirms this much of it, or half of a shorter one."""
SAME_POINT_DISTANCE_M = 5.0
REVISION_STRIDE = 4


def update_prior(prior: Map, merged: Map, subsets: Sequence[DriveSubset]) -> UpdatedMap:
    """Return ``prior`` updated with ``merged``, the map of the aligned ``subsets`` alone. All are in one frame."""
    comparison = MapComparison(prior, merged, subsets)
    correspondence = comparison.correspondence
    roads = find_new_roads(correspondence, prior.lanes, subsets)
    is_on_new_road = roads.flag_points(correspondence.observed.points_m)
    last_ns = merged.history.last_ns if merged.history else UNDATED_NS
    decisions = [Decision(opening, last_ns, None, {}) for opening in find_openings(correspondence, roads, subsets)]
    decisions += comparison.decide_changes(~is_on_new_road)

    elements, confirmed_m = _confirm_elements(prior.elements, comparison)
    new_ids = generate_ids([element.id for element in elements])
    elements, lanes, edits, changes = _apply_decisions(decisions, comparison, elements, list(prior.lanes), new_ids)
    road_lines = [
        _extract_section(comparison, line, new_ids) for line in find_new_road_lines(correspondence, is_on_new_road)
    ]
    road_lines = _match_dimensions(road_lines, prior)
    if lanes and roads.new_tree.n:
        from laneweave.fleet.prior.new_lanes import add_new_road_lanes  # Slow to import.

        lanes = add_new_road_lanes(lanes, road_lines, subsets, roads.frame_masks)
    point_elements = [replace(element, id=next(new_ids)) for element in _find_new_points(prior, merged, roads)]
    observed_m = SAMPLE_SPACING_M * int((comparison.prior_evidence.pass_counts > 0).sum())
    report = UpdateReport(
        prior.length_m,
        min(observed_m, prior.length_m),
        min(confirmed_m, prior.length_m),
        Map(road_lines).length_m,
        changes,
    )
    updated = _assemble_map(
        prior, merged, _match_dimensions(elements + road_lines + point_elements, prior), lanes, report
    )
    if (source := get_current_source(prior)) is None:
        return updated
    from laneweave.formats.maps.lanelet2_patch import patch_source  # Slow to import.

    return patch_source(source, updated, edits)


def _apply_decisions(
    decisions: Sequence[Decision],
    comparison: MapComparison,
    elements: list[MapElement],
    lanes: list[MapLane],
    new_ids: Iterator[int],
) -> tuple[list[MapElement], list[MapLane], list[LineEdit], list[Revision]]:
    """Return the edited elements and lanes, the edits, and a record of each applied or suspected change."""
    edits: list[LineEdit] = []
    changes = []
    for decision in decisions:
        edit = _build_edit(comparison, decision, lanes)
        if any(_is_repeated(edit, other) for other in edits):
            continue
        positions_m = edit.points_m[::REVISION_STRIDE, :2].round(1)
        changes.append(Revision(edit.category, decision.since_ns, positions_m, edit.kind, decision.doubt))
        if decision.doubt is not None:
            continue
        if edit.kind == "added":
            line = _extract_section(comparison, decision.candidate, new_ids)
            elements = [*elements, extend_to_line_ends(line, comparison.prior_lines)]
        else:
            elements = edit_elements(elements, edit, new_ids)
        lanes = edit_lanes(lanes, edit)
        edits.append(edit)
    return elements, lanes, edits, changes


def _confirm_elements(elements: Sequence[MapElement], comparison: MapComparison) -> tuple[list[MapElement], float]:
    """Return ``elements`` with the confirming drives and frames added to their counts, and the confirmed length."""
    prior, observed, shifts_m, matches, _ = comparison.correspondence
    passes = comparison.prior_evidence.passes
    passes = passes[(passes["ratio"] > DETECTED_RATIO) & (np.abs(passes["lateral_m"]) < CONFIRMED_DISTANCE_M)]
    keys, sample_counts = np.unique(
        prior.get_element_indices(passes["query"]) * 2**32 + passes["drive"], return_counts=True
    )
    indices = keys // 2**32
    min_counts = np.minimum(np.diff(prior.offsets) / 2, MIN_CONFIRMED_LENGTH_M / SAMPLE_SPACING_M)
    drive_counts = Counter(indices[sample_counts >= min_counts[indices]].tolist())
    confirmed_by_element = {}
    for index, drive_count in drive_counts.items():
        element = comparison.prior_lines[index]
        rows = prior.get_rows(index)
        counterparts = np.unique(observed.get_element_indices(matches[rows[~np.isnan(shifts_m[rows])]]))
        frame_count = max([drive_count, *(observed.elements[counterpart].frames or 0 for counterpart in counterparts)])
        confirmed_by_element[element] = replace(
            element, frames=(element.frames or 0) + frame_count, drives=(element.drives or 0) + drive_count
        )
    confirmed_m = SAMPLE_SPACING_M * len(np.unique(passes["query"]))
    return [confirmed_by_element.get(element, element) for element in elements], confirmed_m


def _build_edit(comparison: MapComparison, decision: Decision, lanes: Sequence[MapLane]) -> LineEdit:
    candidate = decision.candidate
    samples = comparison.get_samples(candidate)
    points_m = comparison.get_points_m(candidate)
    if candidate.kind == "added":
        element = samples.elements[candidate.element_index]
        return LineEdit("added", element.category, points_m, attributes=element.attributes)
    edit = LineEdit(
        candidate.kind,
        comparison.prior_lines[candidate.element_index].category,
        points_m,
        attributes=decision.attributes,
    )
    if candidate.kind != "moved":
        return edit
    # The shift tapers where the section ends inside the line.
    first, last = samples.get_rows(candidate.element_index)[[0, -1]]
    rows = candidate.rows
    start_distances = rows - rows[0] if rows[0] > first else np.full(len(rows), np.inf)
    end_distances = rows[-1] - rows if rows[-1] < last else np.inf
    shifts_m = candidate.shifts_m * np.minimum(
        np.minimum(start_distances, end_distances) * SAMPLE_SPACING_M / TAPER_LENGTH_M, 1
    )
    edit = replace(edit, shifts_m=shifts_m)
    return replace(edit, moves_markings=_is_towards_lanes(edit, lanes)) if edit.category == BOUNDARY and lanes else edit


def _is_towards_lanes(edit: LineEdit, lanes: Sequence[MapLane]) -> bool:
    """Return whether the middle of a moved section approaches the nearest lane."""
    assert edit.shifts_m is not None
    middle = len(edit.points_m) // 2
    offsets_m = to_complex(np.concatenate([lane.centerline_m[:, :2] for lane in lanes]) - edit.points_m[middle, :2])
    nearest_m = offsets_m[np.abs(offsets_m).argmin()]
    return bool((nearest_m * edit.directions[middle].conj()).imag * edit.shifts_m[middle] > 0)


def _is_repeated(edit: LineEdit, applied: LineEdit) -> bool:
    """Return whether ``applied`` already made ``edit``, as it does where the prior stores a line twice."""
    is_same_kind = (edit.kind, edit.category, edit.attributes.keys()) == (
        applied.kind,
        applied.category,
        applied.attributes.keys(),
    )
    return is_same_kind and applied.compute_coverage(edit.points_m) > 0.5


def _extract_section(comparison: MapComparison, candidate: Candidate, new_ids: Iterator[int]) -> MapElement:
    """Return the section of an element of the new merge that ``candidate`` adds."""
    observed = comparison.correspondence.observed
    element = observed.elements[candidate.element_index]
    rows = observed.get_rows(candidate.element_index)
    if len(candidate.rows) < len(rows):
        vertex_arcs_m = compute_arc_lengths_m(element.points)
        start_m, end_m = (candidate.rows[[0, -1]] - rows[0]) / (len(rows) - 1) * vertex_arcs_m[-1]
        arcs_m = np.unique(vertex_arcs_m.clip(start_m, end_m))
        element = element.replace_points(interpolate_polyline(element.points, arcs_m).round(3))
    return replace(element, id=next(new_ids))


def _find_new_points(prior: Map, merged: Map, roads: NewRoads) -> Iterator[MapElement]:
    """Yield the points, lights and signs that the prior lacks, if several drives or a new road have them."""
    known = [element for element in prior.elements if not is_road_line(element)]
    tree = KDTree(np.reshape([element.points[:, :2].mean(axis=0) for element in known], (-1, 2)))
    for element in (element for element in merged.elements if not is_road_line(element)):
        neighbors = (
            known[index] for index in tree.query_ball_point(element.points[:, :2].mean(axis=0), SAME_POINT_DISTANCE_M)
        )
        is_known = any((other.role or other.category) == (element.role or element.category) for other in neighbors)
        if not is_known and ((element.drives or 0) >= MIN_NEW_OCCASIONS or roads.flag_points(element.points).all()):
            yield element


def _match_dimensions(elements: Sequence[MapElement], prior: Map) -> list[MapElement]:
    """Drop heights for a flat ``prior``, or else give flat ``elements`` the height of its nearest point."""
    axis_counts = {element.points.shape[1] for element in prior.elements}
    if len(axis_counts) != 1 or all(element.points.shape[1] in axis_counts for element in elements):
        return list(elements)
    prior_points_m = np.concatenate([element.points for element in prior.elements])
    tree = KDTree(prior_points_m[:, :2])

    def convert_points(points_m: Floats) -> Floats:
        return np.hstack((points_m[:, :2], prior_points_m[tree.query(points_m[:, :2])[1], 2:]))

    return [
        element if element.points.shape[1] in axis_counts else replace(element, points=convert_points(element.points))
        for element in elements
    ]


def _assemble_map(
    prior: Map, merged: Map, elements: Sequence[MapElement], lanes: Sequence[MapLane], report: UpdateReport
) -> UpdatedMap:
    histories = [history for history in (prior.history, merged.history) if history]
    history = None
    if histories or report.changes:
        old = prior.history or History(UNDATED_NS, UNDATED_NS)
        applied_changes = [change for change in report.changes if not change.doubt]
        open_changes = [
            change
            for change in old.suspected_changes
            if not any(is_covered(change, other) for other in applied_changes)
        ]
        history = History(
            first_ns=min((history.first_ns for history in histories if history.first_ns), default=UNDATED_NS),
            last_ns=max((history.last_ns for history in histories), default=UNDATED_NS),
            revisions=[*old.revisions, *applied_changes],
            suspected_changes=[*open_changes, *(change for change in report.changes if change.doubt)],
        )
    return UpdatedMap(
        elements,
        prior.site or merged.site,
        prior.region_wkt if not report.new_road_m else None,
        dict(Counter(prior.dropped) + Counter(merged.dropped)),
        lanes,
        prior.reference,
        history=history,
        alignments=merged.alignments,
        update=report,
    )
