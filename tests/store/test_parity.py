"""The in-memory merge, the tiled merge and a store give the same map and summary for a faulty fleet."""

from dataclasses import replace

import numpy as np
import pytest
from fleet.screening.curves import build_drive
from fleet.streets import RIGHT_DIVIDER, STREET, build_passes

import laneweave as lw
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.faults import CONVENTION_FAULTS

TILE_M = 100


def translate_drive(drive, y_m, **changes):
    return replace(drive, site_from_ego=build_planar_poses(0, y_m, 0) @ drive.site_from_ego, **changes)


def build_faulty_fleet():
    """Return passes before and after a divider was removed, and one drive with each kind of fault."""
    changed_street = [element for element in STREET if element is not RIGHT_DIVIDER]
    old_passes = build_passes(STREET, range(10, 14))
    new_passes = build_passes(changed_street, range(20, 24))
    jumping, undated, refused, displaced = build_passes(STREET, range(4))
    poses = jumping.site_from_ego.copy()
    poses[10, 1, 3] += 40
    return [
        *old_passes,
        *new_passes,
        replace(old_passes[0], name="exact-copy"),
        replace(jumping, site_from_ego=poses),
        replace(undated, timestamps_ns=undated.timestamps_ns // 1000),
        CONVENTION_FAULTS["x and y are swapped"](refused),
        translate_drive(displaced, 1.2, accuracies_m=np.full(len(displaced), 2.0)),
    ]


def merge_on_every_path(drives, directory):
    """Return the summaries of the in-memory merge, the tiled merge, ``MapStore.add`` and ``MapStore.export``."""
    logs = lw.write_drives(drives, directory / "logs")
    store = lw.MapStore(directory / "store")
    return (
        lw.merge_files(logs, directory / "memory.json", engine="geometric"),
        lw.merge_files(logs, directory / "tiled.json", engine="geometric", tile_m=TILE_M),
        store.add(logs, engine="geometric", tile_m=TILE_M),
        store.export(directory / "exported.json"),
    )


@pytest.fixture(scope="module")
def summaries(tmp_path_factory):
    return merge_on_every_path(build_faulty_fleet(), tmp_path_factory.mktemp("parity"))


def test_every_path_gives_the_same_map(summaries):
    in_memory, tiled, _, exported = summaries
    assert in_memory.elements == tiled.elements == exported.elements == len(STREET) - 1
    for summary in (tiled, exported):
        report = lw.evaluate(lw.read_map(summary.paths[0]), lw.read_map(in_memory.paths[0]))
        assert min(report[category].two_way_f1 for category in ("divider", "boundary", "ped_crossing")) > 99


def test_every_path_reports_the_same_changes_and_corrections(summaries):
    expected_shifts_m = {alignment.drive: alignment.y_m for alignment in summaries[0].alignments}
    assert expected_shifts_m["day-003"] == pytest.approx(-1.2, abs=0.2)
    for summary in summaries:
        (revision,) = summary.histories["town"].revisions
        assert (revision.category, revision.kind) == ("divider", "removed")
        assert revision.since_ns == summaries[0].histories["town"].revisions[0].since_ns
        assert [("microseconds" in reason, count) for reason, count in summary.timestamp_faults.items()] == [(True, 1)]
        shifts_m = {alignment.drive: alignment.y_m for alignment in summary.alignments}
        assert shifts_m == pytest.approx(expected_shifts_m, abs=0.01)


def test_every_path_reports_the_same_input_as_dropped(summaries):
    in_memory, tiled, added, _ = summaries
    assert tiled.dropped == in_memory.dropped
    assert (tiled.drives, tiled.frames) == (added.drives, added.frames) == (in_memory.drives, in_memory.frames)
    assert [finding.drive for finding in in_memory.findings] == ["day-002"]
    assert tiled.findings == added.findings == in_memory.findings
    for reason in (DropReason.DUPLICATE_DRIVES, DropReason.REFUSED_DRIVES, DropReason.POSE_JUMP_FRAMES):
        assert added.dropped[reason] == in_memory.dropped[reason] == 1


def test_every_path_reports_the_time_offset_and_alignment_of_a_single_drive(tmp_path):
    in_memory, *others = merge_on_every_path([build_drive(pose_lead_s=0.5)], tmp_path)
    assert [finding.time_offset_s for finding in in_memory.findings] == pytest.approx([0.5], abs=0.1)
    for summary in others:
        assert (summary.findings, summary.alignments) == (in_memory.findings, in_memory.alignments)


@pytest.mark.parametrize("error_m", [0.0, 1.5])
def test_every_path_aligns_a_single_drive_that_returns(tmp_path, error_m):
    first, second = build_passes(STREET, range(2))
    drive = lw.Drive.from_frames([*first.frames(), *translate_drive(second, error_m).frames()], site="town")
    in_memory, *others = (
        [alignment.largest_m for alignment in summary.alignments] for summary in merge_on_every_path([drive], tmp_path)
    )
    assert in_memory == pytest.approx([error_m / 2], abs=0.3)
    assert others == [pytest.approx(in_memory, abs=0.01)] * 3


def test_store_keeps_suspected_changes(tmp_path):
    drives = [*build_passes(STREET, range(4)), *build_passes(STREET[:3], [10, 11])]
    in_memory, *others = (
        [(change.category, change.kind, change.doubt) for change in summary.histories["town"].suspected_changes]
        for summary in merge_on_every_path(drives, tmp_path)
    )
    assert in_memory
    assert others == [in_memory] * 3


def test_refused_add_leaves_the_store_unchanged(tmp_path):
    accepted, faulty = build_passes(STREET, range(2))
    store = lw.MapStore(tmp_path / "store")
    store.add(accepted, engine="geometric")
    with pytest.raises(lw.InputError, match="drive 'day-001' is refused"):
        store.add(CONVENTION_FAULTS["x and y are swapped"](faulty))
    assert store.export(tmp_path / "map.json").drives == 1
