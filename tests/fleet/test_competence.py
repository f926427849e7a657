"""A pass counts against a line only if it could have reported it, and a copy of a pass does not count."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from engines.scenes import assert_map_matches, build_line
from fleet.streets import BOUNDARIES, DAY_NS, LEFT_DIVIDER, RIGHT_DIVIDER, STREET, build_passes, edit_frames

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.nodes import FitStatus
from laneweave.fleet.selection import select_frame_indices
from laneweave.model.drop_reasons import DropReason

NEW_DAYS = range(20, 28)


def clear_most_frames(index, frame):
    return frame if index < 4 else replace(frame, elements=[])


LIMITED_DETECTORS = {
    "dividers only": lambda: build_passes([LEFT_DIVIDER, RIGHT_DIVIDER], NEW_DAYS),
    "no crossings": lambda: build_passes(STREET[:-1], NEW_DAYS),
    "short range": lambda: build_passes(STREET, NEW_DAYS, window=shapely.box(-12, -6.5, 12, 6.5)),
    "front only": lambda: build_passes(STREET, NEW_DAYS, window=shapely.box(0, -15, 30, 15)),
    "left side only": lambda: build_passes([BOUNDARIES[1], LEFT_DIVIDER], NEW_DAYS),
    "empty frames": lambda: [edit_frames(drive, clear_most_frames) for drive in build_passes(STREET, NEW_DAYS)],
}


@pytest.fixture(scope="module")
def good_passes():
    return build_passes(STREET, range(3))


@pytest.mark.parametrize("detector", LIMITED_DETECTORS)
@pytest.mark.parametrize(("engine", "window"), [("learned", None), ("geometric", "60x30")])
def test_majority_of_limited_detectors_erases_nothing(good_passes, detector, engine, window):
    expected = lw.merge(good_passes, engine=engine, window=window)
    actual = lw.merge(good_passes + LIMITED_DETECTORS[detector](), engine=engine, window=window, align=False)
    assert_map_matches(actual, STREET, max_hausdorff_m=2.0)
    assert actual.elements[-1].score > expected.elements[-1].score - 0.15
    assert not actual.history.revisions


def test_empty_frames_outvote_a_detection_in_one_frame():
    (drive,) = build_passes([build_line((70, 3), (90, 3))], [0])
    ghost = edit_frames(drive, lambda index, frame: frame if index == 12 else replace(frame, elements=[]))
    assert not lw.merge(ghost, window="60x30").elements


@pytest.mark.parametrize("angle_deg", [90, 40])
def test_passes_under_an_overpass_without_heights_do_not_cut_it(angle_deg):
    yaw_rad = np.radians(angle_deg)

    def to_site(x_m, y_m):
        position_m = 80 + complex(x_m, y_m) * np.exp(1j * yaw_rad)
        return position_m.real, position_m.imag

    categories_by_y_m = {-4: "boundary", 0: "divider", 4: "boundary"}
    bridge = [build_line(to_site(-70, y), to_site(70, y), category=name) for y, name in categories_by_y_m.items()]
    bridge_drives = build_passes(bridge, (0, 1), poses=[(*to_site(x, -2), yaw_rad) for x in range(-70, 71, 5)])
    map_ = lw.merge(bridge_drives + build_passes(STREET, NEW_DAYS))
    assert_map_matches(map_, [*STREET, *bridge], max_hausdorff_m=2.0)
    assert not map_.history.revisions


@pytest.mark.parametrize("path", ["memory", "store"])
def test_copies_count_once(good_passes, path, tmp_path):
    (occluded,) = build_passes([*BOUNDARIES, LEFT_DIVIDER, STREET[-1]], [20])
    copies = [
        replace(occluded, name="renamed"),
        replace(occluded, name="trimmed").take(np.arange(20)),
        *(replace(occluded, name=f"{i}", timestamps_ns=occluded.timestamps_ns + i * DAY_NS) for i in (1, 2)),
    ]
    drives = [*good_passes, occluded, *copies]
    if path == "store":
        store = lw.MapStore(tmp_path)
        dropped = store.add(drives).dropped
        map_ = store.maps()["town"]
    else:
        map_ = lw.merge(drives)
        dropped = map_.dropped
    assert_map_matches(map_, STREET, max_hausdorff_m=2.0)
    assert max(element.drives for element in map_.elements) == 4
    assert dropped[DropReason.DUPLICATE_DRIVES] == 1
    assert map_.dropped[DropReason.DUPLICATE_FRAMES] == 20 + 2 * len(occluded)


def test_misfit_is_left_out_only_where_an_aligned_pass_covers_the_ground(good_passes):
    subsets = build_drive_subsets([good_passes[0].take(np.arange(10)), good_passes[1]])
    misfit = PoseCorrection.from_bytes(np.zeros(5).tobytes())._replace(fit_statuses=np.array([FitStatus.MISFIT]))
    (aligned_indices, misfit_indices), dropped = select_frame_indices(subsets, [None, misfit], 0)
    assert len(aligned_indices) == 10
    assert subsets[1].positions_m[misfit_indices, 0].tolist() == list(range(100, 161, 5))
    assert dropped[DropReason.MISFIT_FRAMES] == 20
