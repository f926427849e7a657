"""The change tests on the support ratios and the labels of daily passes at one point."""

import numpy as np
import pytest
from fleet.streets import DAY_NS

from laneweave.fleet.attribute_changes import PassVote, find_first_new_vote
from laneweave.fleet.change_points import find_change_points
from laneweave.fleet.pass_evidence import PASS_EVIDENCE
from laneweave.model.categories import DIVIDER_ID

OFTEN_OCCLUDED = [0.9, 0.8, 0.0, 0.9, 1.0, 0.8, 0.0, 0.9, 0.8, 0.9, 0.0, 0.9, 0.8, 1.0, 0.9]


@pytest.mark.parametrize(
    ("new_ratios", "is_confirmed"),
    [([0, 0, 0, 0], True), ([0, 0, 0, 0.4, 0], False), ([0, 0, 0, 0.4, 0, 0, 0], True)],
)
def test_detection_among_the_newest_misses_delays_a_removal(new_ratios, is_confirmed):
    passes = np.zeros(len(new_ratios) + len(OFTEN_OCCLUDED), PASS_EVIDENCE)
    passes["ratio"] = new_ratios + OFTEN_OCCLUDED
    passes["first_ns"] = DAY_NS * np.arange(len(passes))[::-1]
    assert find_change_points(passes, np.array([DIVIDER_ID]))["is_confirmed"] == is_confirmed


@pytest.mark.parametrize(("old_marks", "is_change"), [(["dashed", "solid"], False), (["solid", "solid"], True)])
def test_relabeling_needs_two_old_passes_that_agree(old_marks, is_change):
    votes = [PassVote(day * DAY_NS, mark) for day, mark in enumerate(old_marks + 10 * ["dashed"])]
    assert find_first_new_vote(votes) == (votes[2] if is_change else None)
