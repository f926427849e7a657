"""Render a scene as a PNG image: top-down panels with headings, a legend and a scale bar."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import CROSSING, Map
from laneweave.model.arrays import Floats
from laneweave.runtime.text import format_count
from laneweave.visualization.raster import draw_tiles
from laneweave.visualization.scene import (
    BACKGROUND_COLOR,
    COVERAGE_OPACITY,
    DASH_LENGTH_M,
    FINDING_COLOR,
    MIN_LANE_OPACITY,
    MUTED_COLOR,
    SEVERE_FINDING_COLOR,
    TEXT_COLOR,
    TRAJECTORY_COLOR,
    TRUTH_COLOR,
    Layer,
    Scene,
    get_finding_color,
)

IMAGE_WIDTH_PX = 1800
MAX_PANEL_HEIGHT_PX = 1400
HEADER_PX = 64
FOOTER_PX = 64
MARGIN_PX = 28
MAX_SCALE_BAR_PX = 200
TITLE_FONT_PX = 30
LABEL_FONT_PX = 21
POINT_RADIUS_PX = 5
MARKER_RADIUS_PX = 9
MIN_DASHED_PX_PER_M = 1.5
SUPERSAMPLING = 3
"""Pillow does not antialias lines, so panels are drawn at this multiple of their size and then downsampled."""


class Panel:
    """A supersampled top-down view of a rectangle around ``center_m``, with y up.

    Arguments named ``coordinates`` are flat lists ``[x0, y0, x1, y1, ...]`` in supersampled pixels.
    """

    def __init__(self, size_px: tuple[int, int], center_m: Floats, px_per_m: float) -> None:
        self.image = Image.new("RGB", (size_px[0] * SUPERSAMPLING, size_px[1] * SUPERSAMPLING), BACKGROUND_COLOR)
        self.canvas = ImageDraw.Draw(self.image, "RGBA")
        self.center_m = center_m
        self.px_per_m = px_per_m
        self.line_width_px = float(np.clip(0.4 * px_per_m, 1.0, 3.0))

    def to_pixels(self, points_m: Floats) -> Floats:
        """Convert (..., 2) points to supersampled pixels."""
        return (points_m - self.center_m) * (1, -1) * self.px_per_m * SUPERSAMPLING + np.array(self.image.size) / 2

    def iterate_visible_lines(self, layer: Layer) -> Iterator[tuple[int, list[float]]]:
        """Yield the index and the coordinates of each line whose bounding box overlaps the panel."""
        pixels = self.to_pixels(layer.points_m)
        starts = layer.offsets[:-1]
        overlaps = (np.minimum.reduceat(pixels, starts) <= self.image.size) & (np.maximum.reduceat(pixels, starts) >= 0)
        for index in np.flatnonzero(overlaps.all(axis=1)).tolist():
            yield index, pixels[layer.offsets[index] : layer.offsets[index + 1]].ravel().tolist()

    def draw_polyline(self, coordinates: list[float], color: str, width_px: float, opacity: float = 1.0) -> None:
        """Draw a polyline, or a circle for a single point."""
        if len(coordinates) == 2:
            self.draw_circle(coordinates, color, POINT_RADIUS_PX, width_px, opacity)
            return
        # Round joints overlap their segments, which shows as dots on a translucent line.
        joint = "curve" if opacity == 1 else None
        self.canvas.line(coordinates, to_rgba(color, opacity), max(1, round(width_px * SUPERSAMPLING)), joint)

    def draw_circle(
        self, center: Sequence[float], color: str, radius_px: float, width_px: float, opacity: float = 1.0
    ) -> None:
        width = max(1, round(width_px * SUPERSAMPLING))
        self.canvas.circle(center, radius_px * SUPERSAMPLING, outline=to_rgba(color, opacity), width=width)

    def draw_arrow(self, coordinates: list[float], color: str, opacity: float = 1.0) -> None:
        """Draw a thin polyline with an arrowhead at its last point."""
        endpoint = complex(*coordinates[-2:])
        previous_point = complex(*coordinates[-4:-2])
        backward = np.exp(1j * np.angle(previous_point - endpoint)) * self.px_per_m * SUPERSAMPLING
        arrowhead = [endpoint + backward * (1.2 + 0.6j), endpoint, endpoint + backward * (1.2 - 0.6j)]
        for line in (coordinates, [value for point in arrowhead for value in (point.real, point.imag)]):
            self.draw_polyline(line, color, self.line_width_px / 2, opacity)

    def draw_elements(self, layer: Layer, scene: Scene) -> None:
        """Draw a layer in its categories' colours, with crossings filled, dashed marks dashed, and directions shown."""
        category_colors = list(scene.category_colors.items())
        for index, coordinates in self.iterate_visible_lines(layer):
            category, color = category_colors[layer.category_ids[index]]
            if category == CROSSING and len(coordinates) > 4:
                self.canvas.polygon(coordinates, to_rgba(color, 0.25))
            polylines = [coordinates]
            if index in layer.dashed_ranges_m and self.px_per_m >= MIN_DASHED_PX_PER_M:
                points_m = layer.points_m[layer.offsets[index] : layer.offsets[index + 1]]
                dashes_m = _split_into_dashes(points_m, layer.dashed_ranges_m[index])
                polylines = [self.to_pixels(dash_m).ravel().tolist() for dash_m in dashes_m]
            if index in layer.headings_rad:
                tick = 2.5 * POINT_RADIUS_PX * SUPERSAMPLING * np.exp(-1j * layer.headings_rad[index])
                polylines.append([*coordinates[:2], coordinates[0] + tick.real, coordinates[1] + tick.imag])
            for polyline in polylines:
                self.draw_polyline(polyline, color, self.line_width_px)
            if index in layer.directed_indices:
                self.draw_arrow(coordinates, color)

    def draw_background_truth(self, truth: Layer, color: str = TRUTH_COLOR) -> None:
        """Draw ground truth as wide lines, for other layers to go on top of."""
        for _, coordinates in self.iterate_visible_lines(truth):
            self.draw_polyline(coordinates, color, 2.5 * self.line_width_px)

    def paste_into(self, image: Image.Image, left_px: int, top_px: int, title: str, subtitle: str) -> None:
        """Downsample the panel into ``image``, under a heading whose top left corner is (``left_px``, ``top_px``)."""
        image.paste(self.image.reduce(SUPERSAMPLING), (left_px + MARGIN_PX // 2, top_px + HEADER_PX))
        canvas = ImageDraw.Draw(image)
        title_font = ImageFont.load_default(TITLE_FONT_PX)
        title_x_px = left_px + MARGIN_PX
        subtitle_x_px = title_x_px + title_font.getlength(title) + 18
        baseline_px = top_px + 44
        canvas.text((title_x_px, baseline_px), title, TEXT_COLOR, title_font, anchor="ls")
        canvas.text((subtitle_x_px, baseline_px), subtitle, MUTED_COLOR, ImageFont.load_default(LABEL_FONT_PX), "ls")


def _split_into_dashes(points_m: Floats, dashed_ranges_m: Sequence[tuple[float, float]]) -> list[Floats]:
    """Return the visible parts of a line, which has blanks of ``DASH_LENGTH_M`` inside ``dashed_ranges_m``."""
    arc_m = compute_arc_lengths_m(points_m)
    bounds_m = [0.0]
    for start_m, end_m in dashed_ranges_m:
        for position_m in np.arange(start_m, end_m - DASH_LENGTH_M, 2 * DASH_LENGTH_M):
            bounds_m += [position_m + DASH_LENGTH_M / 2, position_m + 1.5 * DASH_LENGTH_M]
    ranges_m = np.minimum([*bounds_m, arc_m[-1]], arc_m[-1]).reshape(-1, 2)
    ends_m = interpolate_polyline(points_m, ranges_m.ravel()).reshape(-1, 2, 2)
    rows = zip(ends_m, np.searchsorted(arc_m, ranges_m), strict=True)
    return [np.vstack((start_m, points_m[first:stop], end_m)) for (start_m, end_m), (first, stop) in rows]


def render_png(scene: Scene) -> bytes:
    """Render a panel of the detections if there are drives, and a panel of the map unless there are only drives."""
    panel_kinds = ["detections"] if scene.drives else []
    if scene.map_ is not None or not scene.drives:
        panel_kinds.append("map")
    min_m, max_m = scene.bounds_m
    span_x_m, span_y_m = max_m - min_m
    column_count = len(panel_kinds) if span_x_m < 2 * span_y_m else 1
    column_width_px = IMAGE_WIDTH_PX // column_count
    px_per_m = min((column_width_px - 2 * MARGIN_PX) / span_x_m, MAX_PANEL_HEIGHT_PX / span_y_m)
    panel_height_px = round(span_y_m * px_per_m) + MARGIN_PX
    row_height_px = HEADER_PX + panel_height_px
    image_height_px = len(panel_kinds) // column_count * row_height_px + FOOTER_PX
    image = Image.new("RGB", (IMAGE_WIDTH_PX, image_height_px), BACKGROUND_COLOR)
    for index, kind in enumerate(panel_kinds):
        panel = Panel((column_width_px - MARGIN_PX, panel_height_px), (min_m + max_m) / 2, px_per_m)
        if kind == panel_kinds[-1]:
            draw_tiles(panel.image, scene.orthophoto, panel.to_pixels)
            _draw_coverage(panel, scene)
            _draw_truth(panel, scene)
        if kind == "detections":
            _draw_detections(panel, scene)
            title, subtitle = _format_detections_heading(scene)
        else:
            _draw_map(panel, scene)
            title, subtitle = _format_map_heading(scene)
        row, column = divmod(index, column_count)
        panel.paste_into(image, column * column_width_px, row * row_height_px, title, subtitle)
    canvas = ImageDraw.Draw(image)
    draw_legend(canvas, _list_legend_entries(scene), image.height - FOOTER_PX // 2)
    draw_scale_bar(canvas, px_per_m, image.height - FOOTER_PX // 2, IMAGE_WIDTH_PX - MARGIN_PX)
    return encode_png(image)


def _draw_coverage(panel: Panel, scene: Scene) -> None:
    for layer in scene.coverage_layers:
        for _, coordinates in panel.iterate_visible_lines(layer.lines):
            panel.canvas.polygon(coordinates, to_rgba(layer.color, COVERAGE_OPACITY))


def _draw_truth(panel: Panel, scene: Scene) -> None:
    if scene.is_truth_only:
        panel.draw_elements(scene.truth, scene)
    else:
        panel.draw_background_truth(scene.truth, scene.truth_color)


def _draw_detections(panel: Panel, scene: Scene) -> None:
    layer = scene.detections
    colors = list(scene.category_colors.values())
    opacities = scene.detection_opacity * (layer.scores / max(layer.scores.max(initial=0.0), 1e-9))
    width_px = max(0.7, panel.line_width_px / 2)
    for index, coordinates in panel.iterate_visible_lines(layer):
        panel.draw_polyline(coordinates, colors[layer.category_ids[index]], width_px, opacities[index])
    for _, coordinates in panel.iterate_visible_lines(scene.trajectories):
        panel.draw_polyline(coordinates, TRAJECTORY_COLOR, width_px, 0.6)


def _draw_map(panel: Panel, scene: Scene) -> None:
    for lane_layer in scene.lane_layers:
        opacities = 1 - (1 - MIN_LANE_OPACITY) * (1 - lane_layer.lines.scores)
        for index, coordinates in panel.iterate_visible_lines(lane_layer.lines):
            panel.draw_arrow(coordinates, lane_layer.color, opacities[index])
    panel.draw_elements(scene.merged, scene)
    for overlay, lines in scene.overlays:
        for _, coordinates in panel.iterate_visible_lines(lines):
            panel.draw_polyline(coordinates, overlay.color, 1.5 * panel.line_width_px)
    radius_px = min(MARKER_RADIUS_PX, 2 + 2 * panel.px_per_m)
    for finding in reversed(scene.findings):
        panel.draw_circle(panel.to_pixels(finding.position_m).tolist(), get_finding_color(finding), radius_px, 1.5)


def _format_detections_heading(scene: Scene) -> tuple[str, str]:
    lines = format_count(len(scene.detections), "line")
    frames = format_count(sum(map(len, scene.drives)), "frame")
    return "Detections", f"{lines} in {frames} of {format_count(len(scene.drives), 'drive')}"


def _format_map_heading(scene: Scene) -> tuple[str, str]:
    map_ = scene.map_ or Map(scene.truth_elements)
    title = "Merged map" if scene.drives else truncate_label(scene.title, 80)
    return title, f"{format_count(len(map_.elements), 'line')}, {map_.length_m / 1000:,.1f} km"


def _list_legend_entries(scene: Scene) -> list[tuple[str, str]]:
    """Return (label, colour) pairs. Categories after the third come last, where the legend may be truncated."""
    layers = [("trajectory", TRAJECTORY_COLOR)] if scene.drives else []
    if len(scene.truth) and not scene.is_truth_only:
        layers.append(("truth", scene.truth_color))
    layers += [(lane_layer.name.lower(), lane_layer.color) for lane_layer in scene.lane_layers]
    layers += [(truncate_label(overlay.name, 24), overlay.color) for overlay, _ in scene.overlays]
    if scene.findings:
        layers += [("severe finding", SEVERE_FINDING_COLOR), ("finding", FINDING_COLOR)]
    layers += [(layer.name.lower(), layer.color) for layer in scene.coverage_layers]
    categories = [(truncate_label(category, 24), color) for category, color in scene.category_colors.items()]
    return [*categories[:3], *layers, *categories[3:]]


def draw_legend(canvas: ImageDraw.ImageDraw, entries: Sequence[tuple[str, str]], y_px: int) -> None:
    """Draw (label, colour) pairs in one row. An ellipsis replaces those that do not fit."""
    font = ImageFont.load_default(LABEL_FONT_PX)
    x_px = float(MARGIN_PX)
    for label, color in entries:
        if x_px + 40 + font.getlength(label) > IMAGE_WIDTH_PX - 2 * MAX_SCALE_BAR_PX:
            canvas.text((x_px, y_px), "...", MUTED_COLOR, font, anchor="lm")
            break
        canvas.rounded_rectangle((x_px, y_px - 2, x_px + 30, y_px + 2), 2, color)
        canvas.text((x_px + 40, y_px), label, TEXT_COLOR, font, anchor="lm")
        x_px += 72 + font.getlength(label)


def draw_scale_bar(canvas: ImageDraw.ImageDraw, px_per_m: float, y_px: int, right_px: int) -> None:
    """Draw the longest bar of 1, 2 or 5 times a power of ten metres that fits in ``MAX_SCALE_BAR_PX``."""
    max_length_m = MAX_SCALE_BAR_PX / px_per_m
    decade_m = 10.0 ** np.floor(np.log10(max_length_m))
    length_m = max(factor * decade_m for factor in (1, 2, 5) if factor == 1 or factor * decade_m <= max_length_m)
    left_px = right_px - round(length_m * px_per_m)
    canvas.line([(left_px, y_px - 6), (left_px, y_px + 4), (right_px, y_px + 4), (right_px, y_px - 6)], TEXT_COLOR, 2)
    label = f"{length_m:g} m" if length_m < 1000 else f"{length_m / 1000:g} km"
    canvas.text((left_px - 12, y_px), label, TEXT_COLOR, ImageFont.load_default(LABEL_FONT_PX), anchor="rm")


def truncate_label(text: str, max_length: int) -> str:
    """Collapse each run of whitespace to one space, and keep the first ``max_length`` characters."""
    return " ".join(text.split())[:max_length]


def to_rgba(color: str, opacity: float) -> tuple[int, ...]:
    return (*ImageColor.getrgb(color), round(255 * opacity))


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
