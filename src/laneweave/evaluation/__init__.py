"""Accuracy metrics for maps and for per-frame detections, against ground truth."""

from laneweave.evaluation.frame_metrics import FrameEvaluation, FrameScores, LongRangeFrameScores, evaluate_frames
from laneweave.evaluation.map_metrics import Evaluation, Scores, evaluate
from laneweave.evaluation.report import LaneScores

__all__ = [
    "Evaluation",
    "FrameEvaluation",
    "FrameScores",
    "LaneScores",
    "LongRangeFrameScores",
    "Scores",
    "evaluate",
    "evaluate_frames",
]
