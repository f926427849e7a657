// Drawing one line, point or marker. Lengths are in CSS pixels unless a name says otherwise.
const ARROW_SPACING_PX = 90;
const MIN_DETAIL_PX_PER_M = 1.5; // Below this scale, arrowheads and dashes are left out.
const LANE_WIDTH_PX = 1.6;
const MAX_WIDE_LANE_COUNT = 5000;
const POINT_RADIUS_PX = 5;
const MARKER_RADIUS_PX = 7;

function toScreen([x, y], viewport) {
  const { scale, width, height } = viewport;
  return [(x - viewport.x) * scale + width / 2, (viewport.y - y) * scale + height / 2];
}

// Starts a new path, and skips the vertices within 2 px of the previous one.
function buildLinePath(context, { points, offsets }, line, { x, y, scale, width, height }) {
  const last = offsets[line + 1] - 1;
  let previousX = Infinity;
  let previousY = Infinity;
  context.beginPath();
  for (let i = offsets[line]; i <= last; i++) {
    const pixelX = (points[2 * i] - x) * scale + width / 2;
    const pixelY = (y - points[2 * i + 1]) * scale + height / 2;
    if (i === last || Math.abs(pixelX - previousX) + Math.abs(pixelY - previousY) > 2) {
      context.lineTo(pixelX, pixelY);
      previousX = pixelX;
      previousY = pixelY;
    }
  }
}

// Adds evenly spaced arrowheads to the current path. Lengths are in pixels.
function addArrowheads(context, layer, line, { x, y, scale, width, height }) {
  const { points, offsets } = layer;
  const length = computeLength(layer, line) * scale;
  const spacing = length / Math.max(1, Math.round(length / ARROW_SPACING_PX));
  const size = Math.min(6, 0.8 * scale);
  let distance = spacing / 2; // From the start of the current segment to the next arrowhead.
  for (let i = 2 * offsets[line]; i < 2 * offsets[line + 1] - 2; i += 2) {
    const dx = (points[i + 2] - points[i]) * scale;
    const dy = (points[i + 1] - points[i + 3]) * scale;
    const segmentLength = Math.hypot(dx, dy);
    for (; distance < segmentLength; distance += spacing) {
      const apexX = (points[i] - x) * scale + width / 2 + (dx * distance) / segmentLength;
      const apexY = (y - points[i + 1]) * scale + height / 2 + (dy * distance) / segmentLength;
      const backwardX = (-size * dx) / segmentLength;
      const backwardY = (-size * dy) / segmentLength;
      context.moveTo(apexX + 1.5 * backwardX - backwardY, apexY + 1.5 * backwardY + backwardX);
      context.lineTo(apexX, apexY);
      context.lineTo(apexX + 1.5 * backwardX + backwardY, apexY + 1.5 * backwardY - backwardX);
    }
    distance -= segmentLength;
  }
}

// Starts a new path with a circle, and a tick in the direction `heading` if that is a number.
function buildCirclePath(context, position, radius, viewport, heading) {
  const [left, top] = toScreen(position, viewport);
  context.beginPath();
  context.arc(left, top, radius, 0, 2 * Math.PI);
  if (typeof heading !== "number") return;
  context.moveTo(left, top);
  context.lineTo(left + 2.5 * radius * Math.cos(heading), top - 2.5 * radius * Math.sin(heading));
}

function buildShapePath(context, layer, line, viewport) {
  if (countPoints(layer, line) > 1 || layer.kind === "trajectories") buildLinePath(context, layer, line, viewport);
  else buildCirclePath(context, getMidpoint(layer, line), POINT_RADIUS_PX, viewport, layer.headings[line]);
}

// Returns the alternating lengths of strokes and blanks, in metres, for a line with dashed [start, end] ranges.
function computeDashPattern(ranges) {
  const pattern = [];
  let strokeStart = 0;
  for (const [start, end] of ranges) {
    for (let position = start; position + scene.dashLength <= end; position += 2 * scene.dashLength) {
      pattern.push(position + scene.dashLength / 2 - strokeStart, scene.dashLength);
      strokeStart = position + 1.5 * scene.dashLength;
    }
  }
  return [...pattern, 1e6, 0];
}

function computeLineWidth(layer, { scale, pixelRatio }) {
  // Lines of one device pixel take a much faster path through the browser's rasterizer.
  if (layer.kind === "detections" || layer.kind === "coverage") return 1 / pixelRatio;
  if (layer.kind === "trajectories") return 1;
  if (layer.kind === "lanes") return layer.lineCount > MAX_WIDE_LANE_COUNT && scale < 1 ? 1 : LANE_WIDTH_PX;
  const widthFactor = !layer.color ? 1 : layer.kind === "truth" ? 2.5 : 1.5;
  return widthFactor * Math.min(3, Math.max(1.2, 0.4 * scale));
}

function computeOpacity(layer, line, { pixelRatio }) {
  const score = layer.scores[line];
  if (layer.kind === "detections") return Math.min(1, (scene.detectionOpacity * pixelRatio * score) / layer.maxScore);
  if (layer.kind === "lanes") return scene.minLaneOpacity + (1 - scene.minLaneOpacity) * score;
  return { trajectories: 0.7, coverage: 0.25 }[layer.kind] ?? 1;
}

function drawLine(context, layer, line, viewport) {
  const category = scene.categories[layer.categoryIds[line]];
  const hasDetail = viewport.scale >= MIN_DETAIL_PX_PER_M;
  buildShapePath(context, layer, line, viewport);
  if (hasDetail && (layer.kind === "lanes" || layer.directed[line])) addArrowheads(context, layer, line, viewport);
  // Overlapping detections saturate to their category's colour, against which the map would be invisible.
  const isUnderMap = layer.kind === "detections" && mergedLayer.lineCount && !mergedLayer.hidden;
  context.strokeStyle = layer.color ?? (isUnderMap ? category.dimmedColor : category.color);
  context.lineWidth = computeLineWidth(layer, viewport);
  if (isFilled(layer, line) || countPoints(layer, line) === 1) {
    context.globalAlpha = layer.kind === "coverage" ? scene.coverageOpacity : 0.25;
    context.fillStyle = context.strokeStyle;
    context.fill();
  }
  context.globalAlpha = computeOpacity(layer, line, viewport);
  const dashedRanges = hasDetail && layer.dashed[line];
  if (dashedRanges) context.setLineDash(computeDashPattern(dashedRanges).map((length) => length * viewport.scale));
  context.stroke();
  if (dashedRanges) context.setLineDash([]);
}

// A finding's marker shrinks with the scale, so that the markers of a whole town do not hide it.
function drawFindingMarker(context, layer, line, viewport) {
  const radius = Math.min(MARKER_RADIUS_PX, 1 + 2 * viewport.scale);
  buildCirclePath(context, getMidpoint(layer, line), radius, viewport);
  Object.assign(context, { strokeStyle: scene.findings[line].color, lineWidth: 1.5, globalAlpha: 0.9 }).stroke();
}

// Strokes the current path over a dark casing, which separates it from any colour beneath.
function strokeHighlight(context, color, lineWidth) {
  Object.assign(context, { strokeStyle: scene.backgroundColor, lineWidth: lineWidth + 3 }).stroke();
  Object.assign(context, { strokeStyle: color, lineWidth }).stroke();
}

function drawSelection(context, viewport) {
  if (selection) {
    const { layer, line } = selection;
    if (layer.outlines) {
      buildLinePath(context, layer.outlines, line, viewport);
      Object.assign(context, { fillStyle: `${scene.selectionColor}30` }).fill();
    }
    buildShapePath(context, layer, line, viewport);
    if (layer.kind === "lanes" || layer.directed[line]) addArrowheads(context, layer, line, viewport);
    strokeHighlight(context, scene.selectionColor, 3);
  }
  if (currentFinding !== null) {
    buildCirclePath(context, getMidpoint(findingLayer, currentFinding), 2.5 * MARKER_RADIUS_PX, viewport);
    strokeHighlight(context, scene.selectionColor, 2);
  }
}

// The corners are the image's top left, top right and bottom left. Each tile is extended by half a screen pixel, so
// that antialiasing leaves no seam between tiles.
function drawTile(context, { corners, bitmap }, { x, y, scale, width, height }) {
  const [[left, top], ...ends] = corners.map((p) => [(p[0] - x) * scale + width / 2, (y - p[1]) * scale + height / 2]);
  const axes = ends.map(([endX, endY]) => [endX - left, endY - top]);
  const [marginX, marginY] = axes.map((axis) => 0.5 / Math.hypot(...axis));
  context.save();
  context.transform(...axes.flat(), left, top);
  context.drawImage(bitmap, -marginX, -marginY, 1 + 2 * marginX, 1 + 2 * marginY);
  context.restore();
}
