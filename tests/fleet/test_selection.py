import pytest
from engines.scenes import assert_map_matches
from fleet.streets import BOUNDARIES, STREET, build_passes

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.selection import select_frame_indices
from laneweave.model.drop_reasons import DropReason


def test_merge_drops_and_counts_passes_beyond_the_limit():
    drives = build_passes(STREET, range(20))
    map_ = lw.merge(drives, passes=8)
    assert_map_matches(map_, STREET, max_hausdorff_m=1.5)
    assert map_.dropped[DropReason.REDUNDANT_FRAMES] == 12 * len(drives[0])
    assert DropReason.REDUNDANT_FRAMES not in lw.merge(drives, passes=0).dropped


def test_merge_rejects_a_limit_below_six_passes():
    with pytest.raises(lw.InputError, match=r"passes \(--passes\) must be 0 .* from 6 to .* got 2"):
        lw.merge(build_passes(STREET, [0]), passes=2)


def test_selection_prefers_passes_with_more_detections():
    occluded = build_passes(BOUNDARIES[:1], range(0, 12, 2), first_ns=0)
    unoccluded = build_passes(STREET, range(1, 12, 2), first_ns=0)
    subsets = build_drive_subsets(occluded + unoccluded)
    frame_indices, _ = select_frame_indices(subsets, [None] * len(subsets), 6)
    frame_counts = [len(indices) for indices in frame_indices]
    assert sum(frame_counts[6:]) > 5 * sum(frame_counts[:6])
