"""The content of both the PNG image and the HTML page: layers of polylines in the site frame, and their colours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np

from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Drive, Map, MapElement, MapLane, Reference
from laneweave.model.arrays import Floats, Ints, compute_offsets
from laneweave.model.categories import sort_categories
from laneweave.model.raster import RasterTile
from laneweave.model.review import CoverageCell, Finding, Validation
from laneweave.runtime.errors import InputError

BACKGROUND_COLOR = "#11161d"
TEXT_COLOR = "#e6ebf1"
MUTED_COLOR = "#8f9bab"
TRUTH_COLOR = "#566273"
TRUTH_OVER_ORTHOPHOTO_COLOR = "#3fa796"
TRAJECTORY_COLOR = "#e6ebf1"
DRIVEN_LANE_COLOR = "#5fdc8b"
INFERRED_LANE_COLOR = "#8d86c9"
SELECTION_COLOR = "#ff3df5"
COLORS_BY_CHANGE = {"added": "#d4ff2e", "removed": "#ff3b30", "moved": "#ffffff", "relabeled": "#2effe8"}
OLD_POSITION_COLOR = "#8f9bab"
FINDING_COLOR = "#e6ebf1"
SEVERE_FINDING_COLOR = "#ff3b30"
MIN_SEVERE_SEVERITY = 0.5
_COVERAGE_STYLES = (("Seen by no drive", "#ff3b30"), ("Seen by 1 drive", "#c9a227"), ("Seen by 2 or more", "#566273"))
_KNOWN_CATEGORY_COLORS = {DIVIDER: "#ffb638", BOUNDARY: "#43b9ff", CROSSING: "#ff6e9c"}
_OTHER_CATEGORY_COLORS = ("#ff8250", "#d9b8ff", "#f2f0a0", "#2fb5a8", "#b08968")

MIN_SPAN_M = 20.0
DENSITY_CELL_M = 30.0
DASH_LENGTH_M = 2.0
MAX_DASHED_LENGTH_M = 50_000.0
MIN_LANE_OPACITY = 0.4
"""That of a lane with a confidence of 0."""
COVERAGE_OPACITY = 0.14
_DASHED_MARKS = ("dashed", "double_dashed")


@dataclass(frozen=True)
class Layer:
    """L packed polylines. Line ``i`` is ``points_m[offsets[i]:offsets[i + 1]]``."""

    points_m: Floats
    """(P, 2)."""
    offsets: Ints
    """(L + 1,)."""
    category_ids: Ints
    """(L,) indices into ``Scene.category_colors``."""
    scores: Floats
    """Of lanes, their confidences."""
    dashed_ranges_m: Mapping[int, list[tuple[float, float]]] = field(default_factory=dict)
    """By line index, the ranges of arc length that have a dashed mark."""
    headings_rad: Mapping[int, float] = field(default_factory=dict)
    """By line index, for the point elements that have one."""
    directed_indices: frozenset[int] = frozenset()
    """The elements whose points are in the direction of travel."""

    def __len__(self) -> int:
        return len(self.scores)


@dataclass(frozen=True)
class Overlay:
    """An additional layer of lines in the map's frame, drawn on top in one colour, such as ``#5fdc8b``."""

    name: str
    color: str
    elements: Sequence[MapElement]

    def __post_init__(self) -> None:
        if not re.fullmatch("#[0-9a-fA-F]{6}", self.color):
            raise InputError(f"overlay {self.name!r}: color must have the form #rrggbb, got {self.color!r}")


@dataclass(frozen=True)
class LaneLayer:
    """The centerlines of a subset of the map's lanes."""

    name: str
    color: str
    lanes: dict[int, MapLane]
    """By index in the map."""
    lines: Layer


@dataclass(frozen=True)
class CoverageLayer:
    """The cells with one number of passes, and their outlines."""

    name: str
    color: str
    cells: Sequence[CoverageCell]
    lines: Layer


@dataclass(frozen=True)
class Scene:
    """The layers to draw, and the records that their lines come from, in the same order."""

    title: str
    category_colors: dict[str, str]
    detections: Layer
    trajectories: Layer
    merged: Layer
    truth: Layer
    map_: Map | None
    truth_elements: Sequence[MapElement]
    drives: Sequence[Drive]
    lane_layers: Sequence[LaneLayer] = ()
    overlays: Sequence[tuple[Overlay, Layer]] = ()
    reference: Reference | None = None
    area_m: Sequence[float] | None = None
    """The user's choice of what to show: x_min, y_min, x_max, y_max."""
    orthophoto: Sequence[RasterTile] = ()
    """Drawn under all layers."""
    validation: Validation | None = None

    @property
    def findings(self) -> Sequence[Finding]:
        return self.validation.findings if self.validation is not None else ()

    @property
    def coverage_layers(self) -> list[CoverageLayer]:
        cells = self.validation.coverage if self.validation is not None else ()
        return [
            CoverageLayer(name, color, subset, build_uncategorized_layer([cell.outline_m for cell in subset]))
            for passes, (name, color) in enumerate(_COVERAGE_STYLES)
            if (subset := [cell for cell in cells if min(cell.passes, len(_COVERAGE_STYLES) - 1) == passes])
        ]

    @property
    def is_truth_only(self) -> bool:
        """Whether the ground truth is the only content. It is then drawn in category colours instead of grey."""
        return self.map_ is None and not self.drives

    @property
    def truth_color(self) -> str:
        """The colour of ground truth under other layers. Grey would be invisible on asphalt."""
        return TRUTH_OVER_ORTHOPHOTO_COLOR if self.orthophoto else TRUTH_COLOR

    @property
    def bounds_m(self) -> tuple[Floats, Floats]:
        """The minimum and maximum corner of the view. Ground truth can cover a city, so it counts only if alone."""
        if self.area_m is not None:
            return np.array(self.area_m[:2], dtype=float), np.array(self.area_m[2:], dtype=float)
        layers = [self.merged, self.detections, self.trajectories]
        layers += [lane_layer.lines for lane_layer in self.lane_layers]
        layers += [lines for _, lines in self.overlays]
        points_m = np.concatenate([layer.points_m for layer in layers])
        if not len(points_m) and self.orthophoto:
            points_m = np.concatenate([tile.corners_m for tile in self.orthophoto])
        if not len(points_m):
            points_m = self.truth.points_m if len(self.truth) else np.zeros((1, 2))
        min_m = points_m.min(axis=0)
        max_m = points_m.max(axis=0)
        margin_m = np.maximum(MIN_SPAN_M - (max_m - min_m), 0.0) / 2
        return min_m - margin_m, max_m + margin_m

    @property
    def detection_opacity(self) -> float:
        """Decreases with the number of frames per occupied grid cell, so that the detections' scatter stays visible."""
        cells = np.unique(np.floor(self.trajectories.points_m / DENSITY_CELL_M), axis=0)
        frames_per_cell = max(1, len(self.trajectories.points_m)) / max(1, len(cells))
        return float(np.clip(1.2 / np.sqrt(frames_per_cell), 0.1, 0.7))


def build_scene(
    title: str, map_: Map | None, drives: Sequence[Drive], truths: Sequence[Map], overlays: Sequence[Overlay] = ()
) -> Scene:
    """Project all inputs, which must share one site frame, onto the ground plane."""
    map_elements = map_.elements if map_ else ()
    truth_elements = [element for truth in truths for element in truth.elements]
    overlay_elements = [element for overlay in overlays for element in overlay.elements]
    used_categories = {category for drive in drives for category in drive.gather_detections().categories}
    used_categories |= {element.category for element in (*map_elements, *truth_elements, *overlay_elements)}
    categories = sort_categories(used_categories)
    category_ids = {category: index for index, category in enumerate(categories)}
    palette = cycle(_OTHER_CATEGORY_COLORS)
    return Scene(
        title=title,
        category_colors={category: _KNOWN_CATEGORY_COLORS.get(category) or next(palette) for category in categories},
        detections=_build_detection_layer(drives, category_ids),
        trajectories=build_uncategorized_layer([_get_trajectory_m(drive) for drive in drives]),
        merged=_build_element_layer(map_elements, category_ids),
        truth=_build_element_layer(truth_elements, category_ids),
        map_=map_,
        truth_elements=truth_elements,
        drives=drives,
        lane_layers=_build_lane_layers(map_.lanes if map_ else ()),
        overlays=[(overlay, _build_element_layer(overlay.elements, category_ids)) for overlay in overlays],
    )


def get_finding_color(finding: Finding) -> str:
    return SEVERE_FINDING_COLOR if finding.severity >= MIN_SEVERE_SEVERITY else FINDING_COLOR


def _get_trajectory_m(drive: Drive) -> Floats:
    positions_m = drive.site_from_ego[:, :2, 3]
    return positions_m if drive.timestamps_ns is None else positions_m[np.argsort(drive.timestamps_ns, kind="stable")]


def _build_lane_layers(lanes: Sequence[MapLane]) -> list[LaneLayer]:
    # A surveyed map has no drives, but its lanes are not inferred.
    has_evidence = any(lane.drives or lane.confidence is not None for lane in lanes)
    layers = []
    for name, color, is_inferred in (
        ("Inferred lanes", INFERRED_LANE_COLOR, True) if has_evidence else ("Lanes", DRIVEN_LANE_COLOR, True),
        ("Driven lanes", DRIVEN_LANE_COLOR, False),
    ):
        if subset := {index: lane for index, lane in enumerate(lanes) if lane.inferred == is_inferred}:
            centerlines = build_uncategorized_layer([lane.centerline_m for lane in subset.values()])
            confidences = np.array([1.0 if lane.confidence is None else lane.confidence for lane in subset.values()])
            layers.append(LaneLayer(name, color, subset, replace(centerlines, scores=confidences)))
    return layers


def _build_detection_layer(drives: Sequence[Drive], category_ids: Mapping[str, int]) -> Layer:
    detections = [drive.gather_detections() for drive in drives]
    return _pack_layer(
        [drive.site_points_m(lines) for drive, lines in zip(drives, detections, strict=True)],
        [count for lines in detections for count in np.diff(lines.offsets).tolist()],
        [category_ids[lines.categories[i]] for lines in detections for i in lines.category_ids.tolist()],
        [score for lines in detections for score in lines.scores.tolist()],
    )


def _build_element_layer(elements: Sequence[MapElement], category_ids: Mapping[str, int]) -> Layer:
    layer = _pack_layer(
        [element.points for element in elements],
        [len(element.points) for element in elements],
        [category_ids[element.category] for element in elements],
        [element.score for element in elements],
    )
    return replace(
        layer,
        dashed_ranges_m={
            i: ranges_m for i, element in enumerate(elements) if (ranges_m := _list_dashed_ranges_m(element))
        },
        headings_rad={i: element.heading_rad for i, element in enumerate(elements) if element.heading_rad is not None},
        directed_indices=frozenset(i for i, element in enumerate(elements) if element.is_directed),
    )


def _list_dashed_ranges_m(element: MapElement) -> list[tuple[float, float]]:
    # A line of absurd length would have millions of dashes.
    if not (element.spans or "mark" in element.attributes) or element.length_m > MAX_DASHED_LENGTH_M:
        return []
    spans = element.resolve_spans()
    return [(span.start_m, span.end_m) for span in spans if span.attributes.get("mark") in _DASHED_MARKS]


def build_uncategorized_layer(lines_m: Sequence[Floats]) -> Layer:
    """Pack (N, 2) or (N, 3) lines that are drawn in their layer's colour."""
    return _pack_layer(lines_m, list(map(len, lines_m)), [0] * len(lines_m), [1.0] * len(lines_m))


def _pack_layer(
    chunks_m: Sequence[Floats], point_counts: list[int], category_ids: list[int], scores: list[float]
) -> Layer:
    """Concatenate ``chunks_m``, each the points of one or more lines. The other arguments have one entry per line."""
    points_m = np.concatenate([np.empty((0, 2)), *(chunk_m[:, :2] for chunk_m in chunks_m)])
    return Layer(points_m, compute_offsets(point_counts), np.array(category_ids, dtype=np.int64), np.array(scores))
