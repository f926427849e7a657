// Rendering is double-buffered. The back buffer is drawn in short time slices, and meanwhile the front buffer is
// shifted and scaled to the current viewport.
const TIME_SLICE_MS = 10;

// Resizes the target canvas to the viewport, clears it, and returns its context, which draws in CSS pixels.
function resetCanvas(target, viewport, contextOptions) {
  const { pixelRatio } = viewport;
  const [width, height] = [viewport.width, viewport.height].map((size) => Math.max(1, Math.round(size * pixelRatio)));
  if (target.width !== width || target.height !== height) Object.assign(target, { width, height });
  const context = target.getContext("2d", contextOptions);
  context.setTransform(pixelRatio, 0, 0, pixelRatio, 0, 0);
  context.clearRect(0, 0, viewport.width + 1, viewport.height + 1);
  context.lineJoin = context.lineCap = "round";
  return context;
}

function* renderBuffer(buffer) {
  const viewport = currentViewport;
  buffer.viewport = viewport;
  const context = resetCanvas(buffer.canvas, viewport, { willReadFrequently: true });
  const halfWidth = viewport.width / 2 / viewport.scale;
  const halfHeight = viewport.height / 2 / viewport.scale;
  let drawnCount = 0;
  context.globalAlpha = 1;
  for (const tile of orthophoto.hidden ? [] : orthophoto.tiles) {
    drawTile(context, tile, viewport);
    if (++drawnCount % 20 === 0) yield context.getImageData(0, 0, 1, 1);
  }
  for (const layer of layers) {
    for (let line = 0; line < layer.lineCount; line++) {
      if (!isVisible(layer, line) || !overlapsBox(layer, line, viewport.x, viewport.y, halfWidth, halfHeight)) continue;
      (layer === findingLayer ? drawFindingMarker : drawLine)(context, layer, line, viewport);
      if (++drawnCount % 200 === 0) yield context.getImageData(0, 0, 1, 1); // A read flushes the queued drawing.
    }
  }
}

let [frontBuffer, backBuffer] = [0, 1].map(() => ({ canvas: document.createElement("canvas"), viewport: null }));
let renderTask = null;
let isStale = true;
let isScheduled = false;

function handleAnimationFrame() {
  if (!renderTask && isStale) {
    renderTask = renderBuffer(backBuffer);
    isStale = false;
  }
  const startMs = performance.now();
  while (renderTask && performance.now() - startMs < TIME_SLICE_MS) {
    if (renderTask.next().done) {
      renderTask = null;
      [frontBuffer, backBuffer] = [backBuffer, frontBuffer];
    }
  }
  presentFrontBuffer(currentViewport);
  updateScaleBar(currentViewport);
  isScheduled = Boolean(renderTask) || isStale;
  if (isScheduled) requestAnimationFrame(handleAnimationFrame);
  canvas.setAttribute("aria-busy", isScheduled);
}

// Copies the front buffer to the screen, and highlights the selection.
function presentFrontBuffer(viewport) {
  const context = resetCanvas(canvas, viewport);
  const source = frontBuffer.viewport;
  if (source) {
    const zoomFactor = viewport.scale / source.scale;
    const width = (frontBuffer.canvas.width / source.pixelRatio) * zoomFactor;
    const height = (frontBuffer.canvas.height / source.pixelRatio) * zoomFactor;
    const left = (source.x - source.width / 2 / source.scale - viewport.x) * viewport.scale + viewport.width / 2;
    const top = (viewport.y - source.y - source.height / 2 / source.scale) * viewport.scale + viewport.height / 2;
    context.drawImage(frontBuffer.canvas, left, top, width, height);
  }
  drawSelection(context, viewport);
}

function updateScaleBar({ scale, width }) {
  const maxLength = Math.min(160, width / 4) / scale;
  const decade = 10 ** Math.floor(Math.log10(maxLength));
  const length = decade * ([5, 2].find((factor) => factor * decade <= maxLength) ?? 1);
  getById("scale").style.width = `${length * scale}px`;
  getById("scale").textContent = length < 1000 ? `${+length.toPrecision(1)} m` : `${length / 1000} km`;
}

function requestRender(viewportChanges = {}) {
  const size = { width: innerWidth, height: innerHeight, pixelRatio: devicePixelRatio };
  currentViewport = { ...currentViewport, ...size, ...viewportChanges };
  updateCoordinates();
  isStale = true;
  canvas.setAttribute("aria-busy", true);
  if (!isScheduled) requestAnimationFrame(handleAnimationFrame);
  isScheduled = true;
}
