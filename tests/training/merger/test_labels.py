from typing import NamedTuple

import numpy as np
import pytest
from engines.scenes import build_line, build_poses_along_x, observe_scene

import laneweave as lw
from laneweave.association.drive_subset import DriveSubset
from laneweave.association.pipeline import build_evidence
from laneweave.engines.learned.engine import KEEP_LOGIT, LATERAL_SHIFT, SPLIT_LOGIT
from laneweave.training.merger.labels import compute_line_targets, compute_vertex_targets, match_vertices


class LabelledVertices(NamedTuple):
    x_m: np.ndarray
    y_m: np.ndarray
    keep: np.ndarray
    split: np.ndarray
    shift_y_m: np.ndarray


def build_truth(*elements):
    return lw.Map([lw.MapElement(element.category, element.points) for element in elements])


def label_vertices(detected_lines, truth):
    drive = lw.Drive.from_frames(observe_scene(detected_lines, build_poses_along_x(0, 90)))
    evidence = build_evidence([DriveSubset.from_drive(drive)])
    targets = compute_vertex_targets(evidence.candidates, match_vertices(evidence, truth))
    vertices = evidence.candidates.vertices
    origin_x_m, origin_y_m = evidence.observations.origin_m
    return LabelledVertices(
        x_m=vertices["x"] + origin_x_m,
        y_m=vertices["y"] + origin_y_m,
        keep=targets[:, KEEP_LOGIT],
        split=targets[:, SPLIT_LOGIT],
        shift_y_m=targets[:, LATERAL_SHIFT] * vertices["dx"],
    )


def test_vertex_targets_drop_vertices_past_true_end_and_shift_the_rest():
    labels = label_vertices([build_line((0, 2), (90, 2))], build_truth(build_line((0, 2.5), (60, 2.5))))
    is_on_truth = (labels.x_m > 1) & (labels.x_m < 59)
    assert labels.keep[is_on_truth].all()
    assert not labels.keep[labels.x_m > 61].any()
    assert labels.shift_y_m[is_on_truth] == pytest.approx(0.5, abs=0.1)


def test_vertex_targets_split_where_two_true_lines_meet():
    truth = build_truth(build_line((0, 2), (40, 2)), build_line((40, 2), (90, 2)))
    labels = label_vertices([build_line((0, 2), (90, 2))], truth)
    assert labels.x_m[labels.split > 0] == pytest.approx([40], abs=1.5)


def test_vertex_targets_keep_only_stronger_of_two_duplicates():
    strong = build_line((0, 2), (90, 2))
    labels = label_vertices([strong, build_line((0, 2.8), (90, 2.8), score=0.6)], build_truth(strong))
    assert labels.keep[labels.y_m < 2.4].mean() > 0.95
    assert labels.keep[labels.y_m > 2.4].max() == 0


def test_line_targets_equal_fraction_of_matching_thresholds():
    polylines_m = [np.array([[0, y], [end, y]], float) for y, end in ((0.7, 50), (10, 50), (20.1, 20), (30, 50))]
    truth = build_truth(*(build_line((0, y), (50, y)) for y in (0, 10, 20)))
    match_rates, _ = compute_line_targets(polylines_m, np.zeros(4, int), truth).T
    assert match_rates == pytest.approx([2 / 3, 1, 0, 0])
