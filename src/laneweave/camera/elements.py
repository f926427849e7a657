"""From a decoder's polylines to map elements and drives."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import shapely
from torch import Tensor

from laneweave.camera.decoders.marks import decode_marks
from laneweave.camera.decoders.polylines import PolylinePredictions
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings
from laneweave.model import CROSSING, DIVIDER, Drive, Element, Frame, Pose
from laneweave.model.arrays import Bools
from laneweave.model.cameras import CameraLog

MIN_SCORE = 0.02
_COVERAGE_MARGIN_M = 1.0
_MIN_COVERED_CROSSING_FRACTION = 0.5


def build_elements(
    predictions: PolylinePredictions, settings: CameraSettings, mark_logits: Tensor | None = None
) -> list[list[Element]]:
    """Return each frame's elements in ego-frame metres, by descending score. Crossings are closed into rings.

    Dividers get their attributes from the (B, N, 2) ``mark_logits``.
    """
    scores, category_ids, points_m = predictions.to_numpy(settings.extent_m)
    points_m = points_m.round(3)
    is_ring = category_ids == OUTPUT_CATEGORIES.index(CROSSING)
    points_m[is_ring, 0] = points_m[is_ring, -1] = (points_m[is_ring, 0] + points_m[is_ring, -1]) / 2

    def build_element(frame: int, index: int) -> Element:
        category = OUTPUT_CATEGORIES[category_ids[frame, index]]
        marks = {} if mark_logits is None or category != DIVIDER else decode_marks(mark_logits[frame, index].tolist())
        return Element(category, points_m[frame, index], round(float(scores[frame, index]), 4), marks)

    return [
        [build_element(frame, index) for index in np.argsort(-row, kind="stable") if row[index] >= MIN_SCORE]
        for frame, row in enumerate(scores)
    ]


def clip_to_coverage(elements: Iterable[Element], is_covered: Bools, settings: CameraSettings) -> list[Element]:
    """Clip lines to the convex hull of the (X, Y) cells that cameras cover, and drop crossings mostly outside it.

    The decoder continues lines across the whole window, which behind a forward camera has no evidence.
    """
    centres_m = (np.argwhere(is_covered) + 0.5) * settings.cell_m - np.array(settings.extent_m[:2]) / 2
    hull = shapely.multipoints(centres_m).convex_hull.buffer(_COVERAGE_MARGIN_M, join_style="mitre")
    clipped = []
    for element in elements:
        line = shapely.linestrings(element.points)
        if hull.covers(line):
            clipped.append(element)
        elif element.category == CROSSING:
            if hull.intersection(line).length >= _MIN_COVERED_CROSSING_FRACTION * line.length > 0:
                clipped.append(element)
        else:
            parts = shapely.get_parts(shapely.line_merge(hull.intersection(line), directed=True))
            clipped += [replace(element, points=np.round(part.coords, 3)) for part in parts]
    return clipped


def build_drives(logs: Sequence[CameraLog], frame_elements: Iterable[Sequence[Element]]) -> list[Drive]:
    """Return one drive per log, given the elements of every frame in frame-id order."""
    elements = iter(frame_elements)
    return [_build_drive(log, elements) for log in logs]


def _build_drive(log: CameraLog, elements: Iterator[Sequence[Element]]) -> Drive:
    frames = (
        Frame(Pose(frame.site_from_ego), next(elements), frame.timestamp_ns, frame.token, accuracy_m=frame.accuracy_m)
        for frame in log.frames
    )
    return replace(Drive.from_frames(frames, name=log.name, site=log.site), reference=log.reference)
