import pytest

from laneweave.association.visibility import MIN_CONFIDENCE
from laneweave.geometry.clipping import MIN_CROSSING_M2
from laneweave.model.drop_reasons import DropReason
from laneweave.model.lines import MAX_LENGTH_M, MAX_RANGE_M


@pytest.mark.parametrize(
    ("reason", "limit"),
    [
        (DropReason.OUT_OF_RANGE_LINES, f"{MAX_RANGE_M:.0f} m"),
        (DropReason.OVERLONG_LINES, f"{MAX_LENGTH_M:.0f} m"),
        (DropReason.LOW_SCORE_LINES, f"{MIN_CONFIDENCE:.0%}"),
        (DropReason.SMALL_CROSSINGS, f"{MIN_CROSSING_M2:.0f} m²"),
    ],
)
def test_reason_quotes_enforced_limit(reason, limit):
    assert f" {limit}" in reason


def test_dropped_mapping_behaves_as_if_keyed_by_strings():
    dropped = {DropReason.FRAMES_WITHOUT_POSE: 2}
    assert dropped["frames with no pose"] == 2
    assert str(dropped) == "{'frames with no pose': 2}"
