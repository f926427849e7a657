"""Render one camera frame as a PNG image: its uncertainty, its helper frames, and its map without and with them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFont

from laneweave.geometry.footprints import compute_footprints
from laneweave.model import Element, Map, MapElement, Window
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.text import format_count
from laneweave.visualization.png import (
    FOOTER_PX,
    HEADER_PX,
    IMAGE_WIDTH_PX,
    LABEL_FONT_PX,
    MARGIN_PX,
    SUPERSAMPLING,
    Panel,
    draw_legend,
    draw_scale_bar,
    encode_png,
    to_rgba,
    truncate_label,
)
from laneweave.visualization.scene import BACKGROUND_COLOR, MUTED_COLOR, TEXT_COLOR, TRUTH_COLOR, Scene, build_scene

PANEL_SIZE_PX = (IMAGE_WIDTH_PX // 2 - MARGIN_PX, 470)
MIN_SCORE = 0.3
UNCERTAINTY_COLOR = "#b794ff"
HELPER_COLOR = "#5fdc8b"

_VEHICLE_MARKER = np.array([(1.0, 0.0), (-0.8, 0.65), (-0.4, 0.0), (-0.8, -0.65)])
_EGO_POSE = np.zeros((1, 3))


@dataclass(frozen=True)
class HelpedFrame:
    """The predictions for one camera frame without and with its helper frames. Coordinates are in the ego frame."""

    token: str
    policy: str
    """The policy that selected the helpers."""
    window: Window
    uncertainty: np.ndarray
    """(X, Y) entropies from 0 to 1, on a grid that covers ``window``."""
    alone: Sequence[Element]
    """Predicted without helpers."""
    helped: Sequence[Element]
    """Predicted with helpers."""
    truth: Sequence[Element]
    ego_from_candidates: Floats
    """(M, 3) x and y in metres, and yaw in radians."""
    ego_from_helpers: Floats
    """(K, 3) likewise, in order of selection."""


def render_camera_frame_png(frame: HelpedFrame) -> bytes:
    """Render four panels, with the ego's x axis pointing to the right."""
    alone_scene = _build_prediction_scene(frame.alone, frame.truth)
    helped_scene = _build_prediction_scene(frame.helped, frame.truth)
    (ego_footprint_m,) = _compute_footprint_rings_m(frame.window, _EGO_POSE)
    helper_footprints_m = _compute_footprint_rings_m(frame.window, frame.ego_from_helpers)
    uncertainty_panel, alone_panel, helped_panel = (_fit_panel(ego_footprint_m) for _ in range(3))
    helpers_panel = _fit_panel(
        np.concatenate((ego_footprint_m, *helper_footprints_m, frame.ego_from_candidates[:, :2]))
    )
    panels = (uncertainty_panel, helpers_panel, alone_panel, helped_panel)

    _draw_uncertainty(uncertainty_panel, frame)
    for panel in panels:
        panel.draw_background_truth(alone_scene.truth)
        panel.draw_polyline(panel.to_pixels(ego_footprint_m).ravel().tolist(), MUTED_COLOR, 1.0)
    alone_panel.draw_elements(alone_scene.merged, alone_scene)
    helped_panel.draw_elements(helped_scene.merged, helped_scene)
    for footprint_m in helper_footprints_m:
        coordinates = helpers_panel.to_pixels(footprint_m).ravel().tolist()
        helpers_panel.canvas.polygon(coordinates, to_rgba(HELPER_COLOR, 0.08))
        helpers_panel.draw_polyline(coordinates, HELPER_COLOR, 1.0)
    _draw_vehicles(helpers_panel, frame.ego_from_candidates, MUTED_COLOR, size_px=8)
    for panel in (helpers_panel, helped_panel):
        _draw_vehicles(panel, frame.ego_from_helpers, HELPER_COLOR, size_px=12, numbered=True)
    for panel in panels:
        _draw_vehicles(panel, _EGO_POSE, TEXT_COLOR, size_px=12)

    legend_entries = [
        *(alone_scene.category_colors | helped_scene.category_colors).items(),
        *([("truth", TRUTH_COLOR)] if frame.truth else []),
        ("uncertain", UNCERTAINTY_COLOR),
        ("ego", TEXT_COLOR),
        ("candidate", MUTED_COLOR),
        ("helper", HELPER_COLOR),
    ]
    headings = _format_headings(frame, len(alone_scene.merged), len(helped_scene.merged))
    return encode_png(_compose_image(panels, headings, legend_entries))


def _format_headings(frame: HelpedFrame, alone_line_count: int, helped_line_count: int) -> list[tuple[str, str]]:
    """Return the title and subtitle of each panel."""
    helper_count = len(frame.ego_from_helpers)
    candidates = format_count(len(frame.ego_from_candidates), "candidate")
    threshold = f"scored {MIN_SCORE} or more"
    return [
        ("Uncertainty", f"of frame {truncate_label(frame.token, 40)}"),
        ("Helpers", f"{helper_count} of {candidates}, by {frame.policy}"),
        ("Alone", f"{format_count(alone_line_count, 'line')} {threshold}"),
        (f"With {format_count(helper_count, 'helper')}", f"{format_count(helped_line_count, 'line')} {threshold}"),
    ]


def _compose_image(
    panels: Sequence[Panel], headings: Sequence[tuple[str, str]], legend_entries: Sequence[tuple[str, str]]
) -> Image.Image:
    """Arrange four panels in a 2 x 2 grid, each with its own scale bar, above one legend."""
    panel_width_px, panel_height_px = PANEL_SIZE_PX
    row_height_px = HEADER_PX + panel_height_px + MARGIN_PX
    image = Image.new("RGB", (IMAGE_WIDTH_PX, 2 * row_height_px + FOOTER_PX), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    for index, (panel, (title, subtitle)) in enumerate(zip(panels, headings, strict=True)):
        row, column = divmod(index, 2)
        left_px = column * IMAGE_WIDTH_PX // 2
        top_px = row * row_height_px
        panel.paste_into(image, left_px, top_px, title, subtitle)
        draw_scale_bar(canvas, panel.px_per_m, top_px + row_height_px - MARGIN_PX // 2, left_px + panel_width_px)
    draw_legend(canvas, legend_entries, image.height - FOOTER_PX // 2)
    return image


def _build_prediction_scene(predictions: Sequence[Element], truth: Sequence[Element]) -> Scene:
    predicted_map, truth_map = (
        Map([MapElement(element.category, element.points) for element in elements if element.score >= MIN_SCORE])
        for elements in (predictions, truth)
    )
    return build_scene("", predicted_map, (), [truth_map])


def _compute_footprint_rings_m(window: Window, poses: Floats) -> list[Floats]:
    """Return the outline of ``window`` at each of (N, 3) poses of x, y and yaw."""
    return [shapely.get_coordinates(polygon) for polygon in compute_footprints(window, build_planar_poses(*poses.T))]


def _fit_panel(points_m: Floats) -> Panel:
    """Return an empty panel that contains the bounding box of (N, 2) points."""
    min_m = points_m.min(axis=0)
    max_m = points_m.max(axis=0)
    px_per_m = float(((np.array(PANEL_SIZE_PX) - MARGIN_PX) / (max_m - min_m)).min())
    return Panel(PANEL_SIZE_PX, (min_m + max_m) / 2, px_per_m)


def _draw_uncertainty(panel: Panel, frame: HelpedFrame) -> None:
    window = frame.window
    corners_m = np.array([(window.x_min_m, window.y_max_m), (window.x_max_m, window.y_min_m)])
    left, top, right, bottom = panel.to_pixels(corners_m).round().astype(int).ravel().tolist()
    alpha_mask = Image.fromarray((255 * frame.uncertainty.clip(0, 1).T[::-1]).astype(np.uint8))
    alpha_mask = alpha_mask.resize((right - left, bottom - top), Image.Resampling.NEAREST)
    panel.image.paste(UNCERTAINTY_COLOR, (left, top, right, bottom), alpha_mask)


def _draw_vehicles(panel: Panel, poses: Floats, color: str, *, size_px: float, numbered: bool = False) -> None:
    """Draw an arrow-shaped marker at each of (N, 3) poses of x, y and yaw."""
    for number, pose in enumerate(build_planar_poses(*poses.T), 1):
        marker = panel.to_pixels(_VEHICLE_MARKER * size_px / panel.px_per_m @ pose[:2, :2].T + pose[:2, 3])
        panel.canvas.polygon(marker.ravel().tolist(), color, BACKGROUND_COLOR)
        if numbered:
            x, y = panel.to_pixels(pose[:2, 3])
            font = ImageFont.load_default(LABEL_FONT_PX * SUPERSAMPLING)
            panel.canvas.text((x, y - 1.3 * size_px * SUPERSAMPLING), str(number), color, font, "ms")
