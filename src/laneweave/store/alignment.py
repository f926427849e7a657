"""Incremental alignment: pending drives are solved together with a bounded set of stored ones. The rest stay fixed.

Stored drives are solved again from their original poses, so the first drive at a location has no advantage.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.nodes import FitStatus, Nodes
from laneweave.fleet.alignment.pairs import SubmapJob, select_node_pairs
from laneweave.fleet.alignment.pipeline import NodeSolution, align_nodes, build_correction, summarize_correction
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Ints
from laneweave.model.map import Alignment
from laneweave.runtime.progress import Progress
from laneweave.runtime.workers import WorkerPool
from laneweave.store.catalog import Catalog
from laneweave.store.records import NodeTable

MIN_NODE_BUDGET = 1000
NODE_BUDGET_RATIO = 8
"""Stored nodes to solve again for each pending one, but at least ``MIN_NODE_BUDGET`` (about 20 km of driving)."""
NEIGHBOR_RING_COUNT = 2
SITE_TOLERANCE_M = 0.01
NEIGHBORHOOD_TOLERANCE_M = 0.25
"""A stored drive keeps its correction, and its tiles, unless some node moves by more than this."""


def align_pending_drives(catalog: Catalog, site: str, workers: WorkerPool, progress: Progress) -> list[Alignment]:
    """Compute and record the corrections of the pending drives of ``site``, and invalidate the tiles that change.

    Returns:
        The reports of the pending drives, and then those of the stored drives whose corrections changed.
    """
    names_by_id = catalog.get_drive_names(site)
    pending_ids = set(catalog.list_pending_drives(site))
    is_whole_site = _release_stored_drives(catalog, site, pending_ids, names_by_id)
    table = _read_nodes_and_partners(catalog, site, names_by_id)
    nodes, drive_names = _build_nodes(table, names_by_id)
    solution = align_nodes(nodes, drive_names, partial(_run_jobs, catalog, workers, progress, table))

    stored_tolerance_m = SITE_TOLERANCE_M if is_whole_site else NEIGHBORHOOD_TOLERANCE_M
    pending_alignments = []
    changed_alignments = []
    rows_by_drive = np.split(np.arange(len(table.node_ids)), np.flatnonzero(np.diff(table.drive_ids)) + 1)
    for index, rows in enumerate(rows_by_drive):
        if not table.is_pending[rows[0]]:
            continue
        drive_id = int(table.drive_ids[rows[0]])
        stored = table.select_rows(rows)
        solved = _apply_solution(stored, solution, rows)
        has_changed = _exceeds_tolerance(solved, stored, 0.0 if drive_id in pending_ids else stored_tolerance_m)
        if has_changed:
            catalog.invalidate_tiles(drive_id)
            catalog.update_nodes(solved.node_ids, solved.shifts_m, solved.attributes)
        correction = _build_correction(solved if has_changed else stored)
        alignment = summarize_correction(
            correction, names_by_id[drive_id], site, solution.fits[index], solution.faults.get(index)
        )
        catalog.update_alignment(drive_id, alignment, correction)
        if drive_id in pending_ids:
            pending_alignments.append(alignment)
        elif has_changed:
            changed_alignments.append(alignment)
    return pending_alignments + changed_alignments


def _release_stored_drives(catalog: Catalog, site: str, pending_ids: set[int], names_by_id: Mapping[int, str]) -> bool:
    """Mark as pending the nearest stored drives that fit in the node budget. Return whether those are all of them."""
    node_counts = catalog.count_nodes_by_drive(site)
    pending_count = sum(node_counts[drive_id] for drive_id in pending_ids)
    budget = max(MIN_NODE_BUDGET, NODE_BUDGET_RATIO * pending_count)
    if sum(node_counts.values()) - pending_count <= budget:
        catalog.mark_drives_pending(node_counts)
        return True
    for _ in range(NEIGHBOR_RING_COUNT):
        table = catalog.read_nodes_near_pending_drives(site)
        partners = select_node_pairs(*_build_nodes(table, names_by_id)).ravel()
        drive_ids, pair_counts = np.unique(table.drive_ids[partners[~table.is_pending[partners]]], return_counts=True)
        for drive_id in drive_ids[np.argsort(-pair_counts, kind="stable")].tolist():
            if node_counts[drive_id] <= budget:
                budget -= node_counts[drive_id]
                catalog.mark_drives_pending([drive_id])
    return False


def _read_nodes_and_partners(catalog: Catalog, site: str, names_by_id: Mapping[int, str]) -> NodeTable:
    """Return the pending nodes and the fixed nodes that they are paired with, which on a busy road are few of all."""
    table = catalog.read_nodes_near_pending_drives(site)
    if table.is_pending.all():
        return table
    table = table.select_rows(np.flatnonzero(table.is_pending | (table.attributes["fit_status"] == FitStatus.ALIGNED)))
    pairs = select_node_pairs(*_build_nodes(table, names_by_id))
    return table.select_rows(np.union1d(np.flatnonzero(table.is_pending), pairs))


def _build_nodes(table: NodeTable, names_by_id: Mapping[int, str]) -> tuple[Nodes, list[str]]:
    """Return the nodes, with the pending ones free and unshifted, and the drive names by drive index."""
    starts_drive = np.diff(table.drive_ids, prepend=-1) != 0
    nodes = Nodes(
        table.positions_m,
        table.attributes,
        drive_indices=starts_drive.cumsum() - 1,
        shifts_m=table.shifts_m * ~table.is_pending[:, None],
        is_free=table.is_pending,
    )
    return nodes, [names_by_id[drive_id] for drive_id in table.drive_ids[starts_drive].tolist()]


def _apply_solution(drive_table: NodeTable, solution: NodeSolution, rows: Ints) -> NodeTable:
    attributes = drive_table.attributes.copy()
    attributes["height_shift_m"] = solution.height_shifts_m[rows]
    attributes["fit_status"] = solution.fit_statuses[rows]
    attributes["is_unlocated"] = solution.is_unlocated[rows]
    return drive_table._replace(shifts_m=solution.shifts_m[rows], attributes=attributes)


def _exceeds_tolerance(solved: NodeTable, stored: NodeTable, tolerance_m: float) -> bool:
    return bool(
        np.abs(solved.shifts_m - stored.shifts_m).max() > tolerance_m
        or np.abs(solved.attributes["height_shift_m"] - stored.attributes["height_shift_m"]).max() > tolerance_m
        or (solved.attributes["fit_status"] != stored.attributes["fit_status"]).any()
        or (solved.attributes["is_unlocated"] != stored.attributes["is_unlocated"]).any()
    )


def _build_correction(drive_table: NodeTable) -> PoseCorrection:
    return build_correction(drive_table.positions_m, drive_table.attributes, drive_table.shifts_m)


def _run_jobs(
    catalog: Catalog,
    workers: WorkerPool,
    progress: Progress,
    table: NodeTable,
    jobs: Iterable[SubmapJob],
    job_count: int,
) -> Iterable[Records]:
    """Run ``jobs`` on the workers, reading the submaps of each only when it is due."""
    loaded_jobs = (
        (job, catalog.read_submaps(table.node_ids[job.node_indices], table.positions_m[job.node_indices]))
        for job in jobs
    )
    return progress(workers.map_jobs(_run_loaded_job, loaded_jobs, job_count), "Aligning", job_count)


def _run_loaded_job(loaded_job: tuple[SubmapJob, Submaps]) -> Records:
    job, submaps = loaded_job
    return job.function(submaps)
