"""The paint of the markings that a map contains: dividers and crossings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import shapely

from laneweave.model import DIVIDER, MapElement
from laneweave.model.arrays import Floats
from laneweave.model.surface_classes import SurfaceClass
from laneweave.simulation.cameras.plan.trapezoids import cover_polyline, hatch_polygon, offset_polyline, split_rings_m

_WHITE = SurfaceClass.WHITE_PAINT
_MIN_DASHED_LENGTH_M = 3.0
_CROSSING_STYLES = ("zebra", "ladder", "solid_lines", "dashed_lines")
_CROSSING_STYLE_PROBABILITIES = (0.42, 0.25, 0.18, 0.15)
# Longer than a crossing is wide.
_LONG_EDGE_M = 6.0


def sample_marks(elements: Sequence[MapElement], rng: np.random.Generator) -> list[MapElement]:
    """Give each divider a ``mark`` (dashed or solid) and a ``color`` (white or yellow).

    Most keep their own. The others are resampled, so that a network cannot infer them from the road's layout alone.
    """
    marked = []
    for element in elements:
        if element.category != DIVIDER:
            marked.append(element)
            continue
        mark = element.attributes.get("mark")
        if mark is None or rng.random() < 0.25:
            mark = "dashed" if rng.random() < 0.55 else "solid"
        color = element.attributes.get("color")
        if color not in ("white", "yellow") or rng.random() < 0.15:
            color = "yellow" if rng.random() < 0.25 else "white"
        is_dashed = mark in ("dashed", "double_dashed") and element.length_m >= _MIN_DASHED_LENGTH_M
        attributes = {**element.attributes, "mark": "dashed" if is_dashed else "solid", "color": color}
        marked.append(replace(element, attributes=attributes))
    return marked


def erase_marks(elements: Sequence[MapElement], probability: float, rng: np.random.Generator) -> list[MapElement]:
    """Set the ``mark`` of random dividers to ``none``, as after resurfacing. Centre lines are repainted first."""
    return [
        replace(element, attributes={"mark": "none"})
        if element.category == DIVIDER
        and rng.random() < probability * (0.2 if element.attributes["color"] == "yellow" else 1.0)
        else element
        for element in elements
    ]


def paint_dividers(dividers: Sequence[MapElement], rng: np.random.Generator) -> Iterator[Floats]:
    """Yield the trapezoids of dividers from ``sample_marks``. A neighbourhood has two dash patterns."""
    base_width_m = rng.uniform(0.1, 0.18)
    dashes_m = np.exp(rng.uniform(0, math.log(6), 2))
    gaps_m = np.clip(dashes_m * rng.uniform(0.7, 3.4, 2), 1.0, 9.0)
    for divider in dividers:
        if divider.attributes["mark"] == "none":
            continue
        is_yellow = divider.attributes["color"] == "yellow"
        is_dashed = divider.attributes["mark"] == "dashed"
        paint = SurfaceClass.YELLOW_PAINT if is_yellow else _WHITE
        pattern = int(rng.random() < 0.25)
        dash_gap_m = (dashes_m[pattern], gaps_m[pattern]) if is_dashed else None
        line_m = divider.points[:, :2]
        if rng.random() < (0.03 if is_dashed else 0.6 if is_yellow else 0.12):
            half_spacing_m = base_width_m / 2 + rng.uniform(0.04, 0.09)
            for side in (-1, 1):
                yield cover_polyline(offset_polyline(line_m, side * half_spacing_m), base_width_m, paint, dash_gap_m)
        else:
            yield cover_polyline(line_m, base_width_m * (1.7 if rng.random() < 0.1 else 1.0), paint, dash_gap_m)


def paint_crossings(areas: Sequence[shapely.Polygon], rng: np.random.Generator) -> Iterator[Floats]:
    """Yield the trapezoids of crossings, most of them in one style."""
    main_style = rng.choice(_CROSSING_STYLES, p=_CROSSING_STYLE_PROBABILITIES)
    stripe_m = rng.uniform(0.3, 0.65)
    period_m = stripe_m * rng.uniform(1.8, 2.8)
    line_width_m = rng.uniform(0.12, 0.32)
    dash_gap_m = (rng.uniform(0.25, 0.7), rng.uniform(0.3, 0.6))
    for area in areas:
        for arm, walk_rad in _split_into_arms(area):
            style = main_style if rng.random() < 0.85 else rng.choice(_CROSSING_STYLES)
            paint = SurfaceClass.YELLOW_PAINT if rng.random() < 0.04 else _WHITE
            if style in ("zebra", "ladder"):
                yield hatch_polygon(arm, walk_rad + math.pi / 2, period_m, stripe_m, paint)
            if style != "zebra":
                inner = arm.buffer(-line_width_m / 2, join_style="mitre").simplify(0.05)
                for edge_m in _get_edges_m(inner):
                    step_m = edge_m[1] - edge_m[0]
                    if abs(step_m @ (math.cos(walk_rad), math.sin(walk_rad))) > 0.9 * math.hypot(*step_m):
                        yield cover_polyline(edge_m, line_width_m, paint, dash_gap_m if "dashed" in style else None)


def _get_edges_m(area: shapely.Geometry) -> Floats:
    return split_rings_m(shapely.get_rings(shapely.get_parts(area)))


def _split_into_arms(area: shapely.Polygon) -> Iterator[tuple[shapely.Geometry, float]]:
    """Yield the straight parts of a crossing with their walking directions. A map may merge them round a corner."""
    remainder: shapely.Geometry = area
    for _ in range(8):
        edges_m = _get_edges_m(remainder.simplify(0.15))
        if not len(edges_m):
            return
        edge_m = edges_m[np.linalg.norm(edges_m[:, 1] - edges_m[:, 0], axis=1).argmax()]
        step_m = edge_m[1] - edge_m[0]
        walk_rad = math.atan2(step_m[1], step_m[0])
        if remainder.area > 0.8 * remainder.convex_hull.area or math.hypot(*step_m) < _LONG_EDGE_M:
            yield remainder, walk_rad
            return
        band = shapely.linestrings(edge_m).buffer(5.0, cap_style="square")
        yield remainder.intersection(band), walk_rad
        remainder = remainder.difference(band).buffer(-0.3, join_style="mitre").buffer(0.3, join_style="mitre")
