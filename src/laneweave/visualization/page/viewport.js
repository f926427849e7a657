// Moving the viewport, and the coordinates in the page's corner.
const MIN_FOCUS_SPAN_M = 45;
const NARROW_SCREEN = matchMedia("(max-width: 560px)"); // As in the style sheet.
let pointerPosition = null; // [left, top], or null if the coordinates are those of the centre.

// Returns the largest part of the screen that no panel covers.
function getFreeArea() {
  const area = { left: 0, top: 0, right: innerWidth, bottom: innerHeight };
  const [controls, review] = ["controls", "review"].map((id) => getById(id).getBoundingClientRect());
  if (NARROW_SCREEN.matches) {
    area.top = controls.bottom;
    area.bottom = document.querySelector("footer").getBoundingClientRect().top;
  } else {
    if (getById("controls").open && innerWidth > 800) area.left = controls.right;
    if (review.height) area.right = review.left;
  }
  return { ...area, width: Math.max(1, area.right - area.left), height: Math.max(1, area.bottom - area.top) };
}

function computeFitScale([spanX, spanY], { width, height }) {
  return 0.92 * Math.min(Math.max(1, width) / spanX, Math.max(1, height) / spanY);
}

function screenToScene(left, top) {
  const { x, y, scale, width, height } = currentViewport;
  return [x + (left - width / 2) / scale, y - (top - height / 2) / scale];
}

function panBy(rightPx, downPx) {
  const { x, y, scale } = currentViewport;
  requestRender({ x: x - rightPx / scale, y: y + downPx / scale });
}

// Keeps the point under the screen position (left, top) fixed.
function zoomBy(factor, left = currentViewport.width / 2, top = currentViewport.height / 2) {
  const [pivotX, pivotY] = screenToScene(left, top);
  const { x, y, scale: oldScale } = currentViewport;
  const scale = Math.min(1000, Math.max(computeFitScale(scene.span, currentViewport) / 100, oldScale * factor));
  requestRender({
    x: pivotX + ((x - pivotX) * oldScale) / scale,
    y: pivotY + ((y - pivotY) * oldScale) / scale,
    scale,
  });
}

// Puts a position at the centre of the free area.
function centerOn([x, y], scale) {
  const { left, right, top, bottom } = getFreeArea();
  requestRender({
    x: x - (left + right - innerWidth) / 2 / scale,
    y: y + (top + bottom - innerHeight) / 2 / scale,
    scale,
  });
}

function fitViewport() {
  centerOn([0, 0], computeFitScale(scene.span, getFreeArea()));
}

// Shows all of a line, with some of its surroundings.
function focusOn({ layer, line }) {
  const ranges = [0, 1].map((axis) => [layer.boxMin[2 * line + axis], layer.boxMax[2 * line + axis]]);
  const span = ranges.map(([min, max]) => Math.max(MIN_FOCUS_SPAN_M, 1.2 * (max - min)));
  centerOn(ranges.map(([min, max]) => (min + max) / 2), computeFitScale(span, getFreeArea()));
}

// Pans if a panel has opened over the screen position (left, top).
function revealPosition(left, top) {
  if (document.elementFromPoint(left, top) === canvas) return;
  const position = screenToScene(left, top);
  pointerPosition = null;
  centerOn(position, currentViewport.scale);
}

function updateCoordinates() {
  const { left, right, top, bottom } = pointerPosition ? {} : getFreeArea();
  const position = screenToScene(...(pointerPosition ?? [(left + right) / 2, (top + bottom) / 2]));
  const [siteX, siteY] = position.map((metres, axis) => (metres + scene.origin[axis]).toFixed(2));
  getById("position").textContent = `${pointerPosition ? "" : "centre "}x ${siteX} m, y ${siteY} m`;
  if (scene.degrees) getById("degrees").textContent = formatDegrees(...position);
}
