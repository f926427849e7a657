import json
import runpy
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.spatial.distance import cdist

from laneweave.evaluation import evaluate
from laneweave.evaluation.distances import compare_lines, pack_samples
from laneweave.fleet.pipeline import merge
from laneweave.formats.detections.drives import read_drives
from laneweave.formats.maps.map_json import write_map
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import Map, MapElement
from laneweave.runtime.errors import InputError

REGION = "POLYGON ((0 -10, 40 -10, 40 10, 0 10, 0 -10))"


def build_line(y, start=0, end=40, score=1.0, category="divider"):
    return MapElement(category, [[start, y], [end, y]], score)


def compute_metrics(predicted, truth):
    """Return line precision, line recall, line F1, two-way F1, AP and length F1."""
    return astuple(evaluate(Map(predicted), Map(truth))["divider"])[2:]


def generate_random_walks(seed, count):
    rng = np.random.default_rng(seed)
    return [rng.uniform(0, 20, 2) + rng.normal(0, 4, (rng.integers(2, 7), 2)).cumsum(axis=0) for _ in range(count)]


@pytest.mark.parametrize(("offset_m", "percent"), [(0.0, 100), (0.4, 100), (0.7, 200 / 3), (1.2, 100 / 3), (1.6, 0)])
def test_evaluate_matches_offset_line_at_thresholds_above_offset(offset_m, percent):
    assert compute_metrics([build_line(offset_m)], [build_line(0)]) == pytest.approx([percent] * 6)


def test_overlong_prediction_is_penalized_except_by_line_metrics():
    assert compute_metrics([build_line(0, end=80)], [build_line(0)]) == pytest.approx(
        [100, 100, 100, 0, 0, 67.5], abs=0.5
    )


def test_fragmented_prediction_has_full_length_f1_but_no_match():
    assert compute_metrics([build_line(0, end=20), build_line(0, start=20)], [build_line(0)]) == pytest.approx(
        [0, 0, 0, 0, 0, 100]
    )


def test_true_line_matches_only_one_of_two_duplicates():
    assert compute_metrics([build_line(0), build_line(0.1)], [build_line(0)]) == pytest.approx(
        [50, 100, 200 / 3, 200 / 3, 100, 100]
    )


@pytest.mark.parametrize(("false_score", "ap"), [(0.2, 100), (0.9, 50)])
def test_ap_rewards_ranking_false_positives_last(false_score, ap):
    predicted = Map([build_line(0, score=0.5), build_line(9, score=false_score)])
    assert evaluate(predicted, Map([build_line(0)]))["divider"].ap == pytest.approx(ap)


def test_empty_map_and_single_point_score_zero():
    assert compute_metrics([], [build_line(0)]) == (0,) * 6
    assert compute_metrics([build_line(0, 5, 5)], [build_line(0)])[:5] == (0,) * 5


def test_report_has_truth_categories_and_notes_others():
    report = evaluate(
        Map([build_line(0), build_line(5, category="tram")]), Map([build_line(9, category="stop_line"), build_line(0)])
    )
    assert list(report.categories) == ["divider", "stop_line"]
    assert (report.overall.line_f1, report.overall.truth) == (50, 2)
    assert report.notes == ("Lines of a category that the truth lacks, not scored: 1 (tram)",)


def test_site_map_is_clipped_to_truth_region_and_drive_map_is_not():
    truth = Map([build_line(0)], "town", REGION)
    long_map = Map([build_line(0, end=80)], "town")
    assert evaluate({"town": long_map}, {"drive": truth})["divider"].two_way_f1 == 100
    assert evaluate(long_map, truth)["divider"].two_way_f1 == 100
    assert evaluate({"drive": long_map}, {"drive": truth})["divider"].two_way_f1 == 0


def test_unpaired_truth_counts_as_missed_only_for_map_collection():
    truths = {"a": Map([build_line(0)], "town"), "b": Map([build_line(0)], "village")}
    report = evaluate({"a": truths["a"], "c": truths["a"]}, truths)
    assert report["divider"].line_recall == 50
    assert [note.split(": ")[1] for note in report.notes] == ["1 (b)", "1 (c)"]
    assert evaluate(truths["a"], truths)["divider"].line_recall == 100


@pytest.mark.parametrize(
    ("maps", "truth", "message"),
    [
        ({"x": Map([])}, {"a": Map([build_line(0)])}, "no map .x. is named after"),
        ({"a": Map([]), "town": Map([])}, {"a": Map([build_line(0)], "town")}, "separate directories"),
        (Map([build_line(0)]), Map([]), "no elements"),
        (Map([build_line(0), build_line(np.nan)]), Map([build_line(0)]), "element 2.*NaN"),
        (Map([build_line(0, end=9e7)]), Map([build_line(0)]), "limit is 10,000"),
        ([Map([])], Map([build_line(0)]), "expected a Map"),
    ],
)
def test_evaluate_rejects_invalid_input(maps, truth, message):
    with pytest.raises(InputError, match=message):
        evaluate(maps, truth)


@given(st.integers(0, 10_000), st.sampled_from([0.03, 0.1, 2.0]))
def test_compare_lines_equals_brute_force(seed, step_m):
    truth = generate_random_walks(seed, 3)
    predicted = [
        resample_by_spacing(line_m, step_m)
        for line_m in (truth[0] + 0.6, truth[1][:3] - 0.2, *generate_random_walks(seed + 1, 2))
    ]
    truth = [resample_by_spacing(line_m, step_m) for line_m in truth]
    thresholds_m = np.array([0.5, 1.5])
    pairs = compare_lines(pack_samples(predicted), pack_samples(truth), thresholds_m)
    row_by_pair = {pair: row for row, pair in enumerate(zip(pairs.predicted_indices, pairs.truth_indices, strict=True))}
    for i, j in np.ndindex(4, 3):
        distances_m = cdist(predicted[i], truth[j])
        row = row_by_pair.get((i, j))
        if row is None:
            assert distances_m.min() > 1.5
            continue
        chamfer_m = (distances_m.min(0).mean() + distances_m.min(1).mean()) / 2
        assert pairs.chamfer_m[row] == pytest.approx(chamfer_m if chamfer_m <= 1.5 else np.inf)
        assert pairs.predicted_coverage[row] == pytest.approx((distances_m.min(1)[:, None] < thresholds_m).mean(0))
        assert pairs.truth_coverage[row] == pytest.approx((distances_m.min(0)[:, None] < thresholds_m).mean(0))


@given(st.integers(0, 10_000))
def test_evaluate_is_invariant_to_order_and_origin(seed):
    truth = generate_random_walks(seed, 5)
    predicted = [points + 0.19 * i for i, points in enumerate(truth)]

    def evaluate_transformed(origin_m, order_step):
        return compute_metrics(
            [MapElement("divider", points + origin_m, 1 / (1 + i)) for i, points in enumerate(predicted)][::order_step],
            [MapElement("divider", points + origin_m) for points in truth][::order_step],
        )

    assert evaluate_transformed((500_000, 5_400_000), -1) == pytest.approx(evaluate_transformed(0, 1), abs=0.1)


@pytest.mark.parametrize("per_drive", [True, False])
def test_evaluate_equals_reference_scorer(shared, tmp_path, per_drive):
    data_directory = shared / "data/real-drives"
    (tmp_path / "truth").mkdir()
    files = sorted((data_directory / "truth").glob("*.json"))[::4]
    for file in files:
        (tmp_path / "truth" / file.name).write_bytes(file.read_bytes())
    groups = {}
    for drive in read_drives([data_directory / "drives" / f"{file.stem}.jsonl" for file in files[1:]]):
        groups.setdefault(drive.name if per_drive else drive.site, []).append(drive)
    for name, drives in groups.items():
        write_map(merge(drives), tmp_path / "maps" / f"{name}.json")
    expected = runpy.run_path(str(shared / "bench/score.py"))["score"](tmp_path / "maps", tmp_path / "truth")
    report = evaluate(tmp_path / "maps", tmp_path / "truth")
    assert report.overall.line_f1 > 20
    for category, metrics in expected.items():
        assert astuple(report[category])[2:] == pytest.approx(list(metrics.values()), abs=0.0501)


def test_evaluate_command_prints_table_or_json(run, tmp_path):
    write_map(Map([build_line(0.7)]), tmp_path / "map.json")
    write_map(Map([build_line(0)]), tmp_path / "truth.json")
    status, table, _ = run("evaluate", tmp_path / "map.json", tmp_path / "truth.json")
    assert (status, table.splitlines()[1].split()) == (0, ["divider", "1", "1", *["66.7"] * 6])
    _, text, _ = run("evaluate", tmp_path / "map.json", tmp_path / "truth.json", "--json")
    assert json.loads(text)["categories"]["divider"]["ap"] == pytest.approx(200 / 3)


def test_evaluate_command_reports_missing_input(run, tmp_path):
    assert run("evaluate", tmp_path, tmp_path) == (1, "", f"Error: found no map in {tmp_path}\n")
    assert "need --drives or --frames" in run("evaluate", tmp_path, tmp_path, "--window", "60x30")[2]
