"""Render a scene as a self-contained HTML page: ``page/page.html`` with its scripts and the scene's JSON embedded."""

import base64
import html
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from string import Template
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from laneweave.georeferencing.projection import to_degrees
from laneweave.model import CROSSING, Map, MapElement, Reference
from laneweave.model.arrays import Floats
from laneweave.model.review import Finding
from laneweave.visualization.details import Details, LineReference, MapLinks, describe_coverage_cell, describe_element
from laneweave.visualization.raster import encode_tile
from laneweave.visualization.scene import (
    BACKGROUND_COLOR,
    COVERAGE_OPACITY,
    DASH_LENGTH_M,
    FINDING_COLOR,
    MIN_LANE_OPACITY,
    MUTED_COLOR,
    SELECTION_COLOR,
    TEXT_COLOR,
    TRAJECTORY_COLOR,
    LaneLayer,
    Layer,
    Scene,
    build_scene,
    build_uncategorized_layer,
    get_finding_color,
)

MIN_QUANTIZATION_STEP_M = 0.001
MAX_QUANTIZED_VALUE = 2e9
"""Coordinates are embedded as int32."""
GRID_NODES_PER_AXIS = 13
GRID_MARGIN_M = 2000.0
SCRIPT_NAMES = ("data.js", "drawing.js", "rendering.js", "viewport.js", "selection.js", "controls.js")


class _PageLayer(NamedTuple):
    kind: str
    label: str
    color: str | None
    """``None`` draws each line in its category's colour."""
    lines: Layer
    details: Sequence[Details] = ()
    ids: Sequence[int | str | None] = ()
    outlines: Layer | None = None
    """Of lanes, the ring around each."""
    first_successors: Sequence[LineReference | None] = ()
    first_predecessors: Sequence[LineReference | None] = ()


def render_html(scene: Scene) -> bytes:
    """Return the page in UTF-8. Names from users' files appear in it only as escaped text or inside JSON."""
    assets = files(__package__) / "page"
    page = Template((assets / "page.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(scene.title),
        background=BACKGROUND_COLOR,
        text=TEXT_COLOR,
        muted=MUTED_COLOR,
        script="\n".join((assets / name).read_text(encoding="utf-8") for name in SCRIPT_NAMES),
        # With every "<" escaped, no string can close the script element or open a comment.
        scene=msgspec.json.encode(_encode_scene(scene)).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def render_notebook_html(map_: Map) -> str:
    """Return the map's page in an iframe, which isolates its script and styles from the notebook's."""
    page = render_html(replace(build_scene(map_.site or "Map", map_, [], []), reference=map_.reference)).decode()
    style = "width: 100%; height: 520px; border: 0"
    return f'<iframe title="Map" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _encode_scene(scene: Scene) -> dict[str, object]:
    """Return the object that ``data.js`` reads. Points are quantized relative to the centre of the view."""
    min_m, max_m = scene.bounds_m
    origin_m = (min_m + max_m) / 2
    span_m = max_m - min_m
    layers, links = _list_page_layers(scene)
    all_lines = [lines for layer in layers for lines in (layer.lines, layer.outlines) if lines]
    half_extent_m = max((np.abs(lines.points_m - origin_m).max(initial=0.0) for lines in all_lines), default=0.0)
    step_m = float(max(MIN_QUANTIZATION_STEP_M, half_extent_m / MAX_QUANTIZED_VALUE))
    frame_ids = [drive.gather_detections().frame_ids for drive in scene.drives]
    return {
        "origin": origin_m.tolist(),
        "span": span_m.tolist(),
        "unit": step_m,
        "degrees": scene.reference and _encode_degree_grid(scene.reference, origin_m, max(half_extent_m, *span_m)),
        "categories": [
            {"name": name, "color": color, "filled": name == CROSSING} for name, color in scene.category_colors.items()
        ],
        "textColor": TEXT_COLOR,
        "backgroundColor": BACKGROUND_COLOR,
        "selectionColor": SELECTION_COLOR,
        "dashLength": DASH_LENGTH_M,
        "minLaneOpacity": MIN_LANE_OPACITY,
        "coverageOpacity": COVERAGE_OPACITY,
        "isValidated": scene.validation is not None,
        "findings": [_encode_finding(finding, links) for finding in scene.findings],
        "detectionOpacity": scene.detection_opacity,
        "layers": [_encode_layer(layer, origin_m, step_m) for layer in layers],
        "orthophoto": [encode_tile(tile, origin_m) for tile in scene.orthophoto],
        "drives": [
            {"name": drive.name, "frames": len(drive), "lines": len(ids)}
            for drive, ids in zip(scene.drives, frame_ids, strict=True)
        ],
        "detectionFrames": _encode_array(np.concatenate([[], *frame_ids]), "<i4"),
    }


def _list_page_layers(scene: Scene) -> tuple[list[_PageLayer], MapLinks]:
    """Return the layers in drawing order, bottom first, and the links into them."""
    map_ = scene.map_ or Map([])
    truth_color = None if scene.is_truth_only else scene.truth_color
    layers = [
        *(
            _PageLayer("coverage", layer.name, layer.color, layer.lines, list(map(describe_coverage_cell, layer.cells)))
            for layer in scene.coverage_layers
        ),
        _build_element_layer("truth", "Truth", truth_color, scene.truth, scene.truth_elements),
        _PageLayer("detections", "Detections", None, scene.detections),
        _PageLayer("trajectories", "Trajectories", TRAJECTORY_COLOR, scene.trajectories),
    ]
    lane_references = {
        lane_index: (layer_index, line)
        for layer_index, layer in enumerate(scene.lane_layers, len(layers))
        for line, lane_index in enumerate(layer.lanes)
    }
    links = MapLinks(map_, lane_references, element_layer_index=len(layers) + len(scene.lane_layers))
    layers += [_build_lane_layer(layer, links) for layer in scene.lane_layers]
    merged_layer = _build_element_layer("merged", "Merged map", None, scene.merged, map_.elements)
    layers.append(merged_layer._replace(ids=links.element_ids))
    for overlay, lines in scene.overlays:
        layers.append(_build_element_layer("overlay", overlay.name, overlay.color, lines, overlay.elements))
    finding_lines = build_uncategorized_layer([finding.points_m for finding in scene.findings])
    layers.append(_PageLayer("findings", "Finding markers", FINDING_COLOR, finding_lines))
    return layers, links


def _build_element_layer(
    kind: str, label: str, color: str | None, lines: Layer, elements: Sequence[MapElement]
) -> _PageLayer:
    details = [describe_element(element) for element in elements]
    return _PageLayer(kind, label, color, lines, details, [element.id for element in elements])


def _build_lane_layer(layer: LaneLayer, links: MapLinks) -> _PageLayer:
    rings_m = [np.vstack((lane.left.points_m[:, :2], lane.right.points_m[::-1, :2])) for lane in layer.lanes.values()]
    return _PageLayer(
        "lanes",
        layer.name,
        layer.color,
        layer.lines,
        details=[links.describe_lane(index) for index in layer.lanes],
        ids=[links.lane_ids[index] for index in layer.lanes],
        outlines=build_uncategorized_layer(rings_m),
        first_successors=[links.get_first_successor(index) for index in layer.lanes],
        first_predecessors=[links.get_first_predecessor(index) for index in layer.lanes],
    )


def _encode_layer(layer: _PageLayer, origin_m: Floats, step_m: float) -> dict[str, object]:
    return {
        "kind": layer.kind,
        "label": layer.label,
        "color": layer.color,
        "details": layer.details,
        "ids": [None if id_ is None else str(id_) for id_ in layer.ids],
        **_encode_lines(layer.lines, origin_m, step_m),
        "categories": _encode_array(layer.lines.category_ids, "<i4"),
        "scores": _encode_array(layer.lines.scores, "<f8"),
        "dashed": layer.lines.dashed_ranges_m,
        "headings": {index: float(heading_rad) for index, heading_rad in layer.lines.headings_rad.items()},
        "directed": dict.fromkeys(sorted(layer.lines.directed_indices), True),
        "outlines": layer.outlines and _encode_lines(layer.outlines, origin_m, step_m),
        "firstSuccessors": layer.first_successors,
        "firstPredecessors": layer.first_predecessors,
    }


def _encode_lines(lines: Layer, origin_m: Floats, step_m: float) -> dict[str, str]:
    return {
        "points": _encode_array(np.rint((lines.points_m - origin_m) / step_m), "<i4"),
        "offsets": _encode_array(lines.offsets, "<i4"),
    }


def _encode_finding(finding: Finding, links: MapLinks) -> dict[str, object]:
    return {
        "kind": finding.kind.replace("_", " "),
        "severity": f"{finding.severity:.2f}",
        "message": finding.message,
        "color": get_finding_color(finding),
        "reference": links.find_subject(finding),
    }


def _encode_degree_grid(reference: Reference, origin_m: Floats, half_extent_m: float) -> dict[str, object]:
    """Return longitudes and latitudes on a square grid centred on ``origin_m``, which the script interpolates."""
    half_extent_m += GRID_MARGIN_M
    axis_m = np.linspace(-1, 1, GRID_NODES_PER_AXIS) * half_extent_m
    degrees = to_degrees(np.stack(np.meshgrid(axis_m, axis_m), axis=-1).reshape(-1, 2) + origin_m, reference)
    # Unwrap the longitudes, so that they are continuous across the antimeridian.
    degrees[:, 0] = degrees[0, 0] + (degrees[:, 0] - degrees[0, 0] + 180) % 360 - 180
    return {"reach": float(half_extent_m), "nodes": GRID_NODES_PER_AXIS, "values": _encode_array(degrees, "<f8")}


def _encode_array(values: ArrayLike, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()
