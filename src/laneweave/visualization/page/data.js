// The scene's data, and geometry on it. The page's scripts are concatenated in the order of SCRIPT_NAMES in html.py.
// Positions are metres from scene.origin. They are converted to pixels in float64: a canvas transform is float32.
// A `line` is an index into a layer's packed polylines, and `points` holds x0, y0, x1, y1, ...
// A `target` is { layer, line }.
const getById = (id) => document.getElementById(id);
const scene = JSON.parse(getById("scene").textContent);
const canvas = getById("map");

function decodeArray(base64, ArrayType) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new ArrayType(bytes.buffer);
}

function decodeLines(encoded) {
  const points = Float64Array.from(decodeArray(encoded.points, Int32Array)).map((steps) => steps * scene.unit);
  const offsets = decodeArray(encoded.offsets, Int32Array);
  const lineCount = offsets.length - 1;
  // The bounding box of each line.
  const boxMin = new Float64Array(2 * lineCount).fill(Infinity);
  const boxMax = new Float64Array(2 * lineCount).fill(-Infinity);
  for (let line = 0; line < lineCount; line++) {
    for (let i = 2 * offsets[line]; i < 2 * offsets[line + 1]; i++) {
      const boxIndex = 2 * line + (i & 1);
      boxMin[boxIndex] = Math.min(boxMin[boxIndex], points[i]);
      boxMax[boxIndex] = Math.max(boxMax[boxIndex], points[i]);
    }
  }
  return { lineCount, points, offsets, boxMin, boxMax };
}

function decodeLayer(encoded) {
  const { kind } = encoded;
  const scores = decodeArray(encoded.scores, Float64Array);
  return {
    ...encoded,
    ...decodeLines(encoded),
    scores,
    outlines: encoded.outlines && decodeLines(encoded.outlines),
    categoryIds: decodeArray(encoded.categories, Int32Array),
    maxScore: scores.reduce((a, b) => Math.max(a, b), 1e-9),
    hasScores: ["merged", "detections", "overlay", "lanes"].includes(kind),
    hasCategories: ["merged", "detections", "overlay", "truth"].includes(kind),
    hidden: false,
  };
}

const layers = scene.layers.map(decodeLayer); // In drawing order, bottom first.
const mergedLayer = layers.find(({ kind }) => kind === "merged");
const findingLayer = layers.find(({ kind }) => kind === "findings");
const degreeGrid = scene.degrees && decodeArray(scene.degrees.values, Float64Array);
const detectionFrames = decodeArray(scene.detectionFrames, Int32Array);
for (const category of scene.categories) {
  category.dimmedColor = `rgb(${category.color.match(/\w\w/g).map((hex) => Math.round(0.5 * parseInt(hex, 16)))})`;
}
const orthophoto = { tiles: [], hidden: false };
let minScore = 0;
let findingKind = ""; // The only kind of finding to show, or all.
let selection = null; // A target.
let currentFinding = null; // A line of findingLayer.
// Immutable: { x, y } of the centre in metres, scale in px/m, { width, height } in CSS pixels, and pixelRatio.
let currentViewport = null;

function isVisible(layer, line) {
  if (layer.hidden || (layer.hasScores && minScore > 0 && layer.scores[line] < minScore)) return false;
  if (layer === findingLayer) return !findingKind || scene.findings[line].kind === findingKind;
  return !layer.hasCategories || !scene.categories[layer.categoryIds[line]].hidden;
}

// A reference is [layer index, line], as the scene stores a link.
function resolveReference([layerIndex, line]) {
  return { layer: layers[layerIndex], line };
}

function isFilled(layer, line) {
  if (layer.kind === "coverage") return true;
  const canFill = layer.kind === "overlay" || (layer.kind !== "detections" && !layer.color);
  return layer.hasCategories && canFill && scene.categories[layer.categoryIds[line]].filled;
}

function countPoints({ offsets }, line) {
  return offsets[line + 1] - offsets[line];
}

// The middle point of a line, or the midpoint of its middle segment.
function getMidpoint(layer, line) {
  const count = countPoints(layer, line);
  const [i, j] = [count - 1, count].map((twice) => 2 * (layer.offsets[line] + Math.floor(twice / 2)));
  return [0, 1].map((axis) => (layer.points[i + axis] + layer.points[j + axis]) / 2);
}

function overlapsBox({ boxMin, boxMax }, line, x, y, halfWidth, halfHeight) {
  const i = 2 * line;
  if (!(boxMin[i] <= x + halfWidth && boxMax[i] >= x - halfWidth)) return false;
  return boxMin[i + 1] <= y + halfHeight && boxMax[i + 1] >= y - halfHeight;
}

function computeLength({ points, offsets }, line) {
  let length = 0;
  for (let i = 2 * offsets[line] + 2; i < 2 * offsets[line + 1]; i += 2) {
    length += Math.hypot(points[i] - points[i - 2], points[i + 1] - points[i - 1]);
  }
  return length;
}

function computeDistance({ points, offsets }, line, x, y) {
  let minDistance = Infinity;
  for (let i = offsets[line]; i < offsets[line + 1]; i++) {
    const j = Math.min(i + 1, offsets[line + 1] - 1);
    const dx = points[2 * j] - points[2 * i];
    const dy = points[2 * j + 1] - points[2 * i + 1];
    const offsetX = x - points[2 * i];
    const offsetY = y - points[2 * i + 1];
    const fraction = Math.min(1, Math.max(0, (offsetX * dx + offsetY * dy) / (dx * dx + dy * dy) || 0));
    minDistance = Math.min(minDistance, Math.hypot(offsetX - fraction * dx, offsetY - fraction * dy));
  }
  return minDistance;
}

// The even-odd rule.
function containsPoint({ points, offsets }, line, x, y) {
  let isInside = false;
  for (let i = offsets[line], j = offsets[line + 1] - 1; i < offsets[line + 1]; j = i++) {
    const [x0, y0, x1, y1] = [points[2 * j], points[2 * j + 1], points[2 * i], points[2 * i + 1]];
    if (y0 > y !== y1 > y && x < x0 + ((y - y0) * (x1 - x0)) / (y1 - y0)) isInside = !isInside;
  }
  return isInside;
}

// Bicubic Lagrange interpolation on the 4 x 4 nearest grid nodes. Returns "" outside the grid.
function formatDegrees(x, y) {
  const { reach: halfExtent, nodes: nodeCount } = scene.degrees;
  if (Math.max(Math.abs(x), Math.abs(y)) > halfExtent) return "";
  const [columnWeights, rowWeights] = [x, y].map((metres) => {
    const position = ((metres / halfExtent + 1) / 2) * (nodeCount - 1);
    const nodes = [0, 1, 2, 3].map((i) => i + Math.max(0, Math.min(nodeCount - 4, Math.floor(position) - 1)));
    const computeWeight = (i) =>
      nodes.reduce((weight, j) => (i === j ? weight : (weight * (position - j)) / (i - j)), 1);
    return nodes.map((i) => [i, computeWeight(i)]);
  });
  let longitude = 0;
  let latitude = 0;
  for (const [row, rowWeight] of rowWeights) {
    for (const [column, columnWeight] of columnWeights) {
      longitude += rowWeight * columnWeight * degreeGrid[2 * (row * nodeCount + column)];
      latitude += rowWeight * columnWeight * degreeGrid[2 * (row * nodeCount + column) + 1];
    }
  }
  return `lat ${latitude.toFixed(7)}, lon ${(((longitude + 540) % 360) - 180).toFixed(7)}`;
}
