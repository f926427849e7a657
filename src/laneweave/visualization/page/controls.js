// The filters, the pointer and the keyboard, and the page's start.
const LEGEND_ORDER = ["findings", "overlay", "merged", "lanes", "truth", "trajectories", "detections", "coverage"];
const toggles = []; // The layers, categories and orthophoto that have a checkbox.

// The controls are the only record of the filters, so that the two agree whatever the browser restores.
function applyFilters() {
  for (const toggle of toggles) toggle.hidden = !toggle.checkbox.checked;
  minScore = getById("score").valueAsNumber;
  getById("cut").value = minScore.toFixed(2);
  findingKind = getById("finding-kind").value;
  for (const layer of layers.filter(({ countNode }) => countNode)) {
    let visibleCount = 0;
    for (let line = 0; line < layer.lineCount; line++) visibleCount += isVisible(layer, line);
    layer.countNode.textContent = visibleCount.toLocaleString("en");
  }
  if (!listVisibleFindings().includes(currentFinding)) currentFinding = null;
  updateFindingPanel();
  setSelection(selection && isVisible(selection.layer, selection.line) ? selection : null);
}

function revealTarget({ layer, line }) {
  if (isVisible(layer, line)) return;
  layer.checkbox.checked = true;
  if (layer.hasCategories) scene.categories[layer.categoryIds[line]].checkbox.checked = true;
  if (layer.hasScores && layer.scores[line] < minScore) getById("score").value = 0;
  applyFilters();
}

function showAll() {
  for (const { checkbox } of toggles) checkbox.checked = true;
  getById("score").value = 0;
  getById("finding-kind").value = "";
  applyFilters();
  fitViewport();
}

// `toggle` is a layer, a category or the orthophoto.
function addVisibilityCheckbox(sectionId, toggle, ...label) {
  const properties = { type: "checkbox", autocomplete: "off", defaultChecked: true, onchange: applyFilters };
  toggle.checkbox = Object.assign(createNode("input"), properties);
  toggle.checkbox.style.accentColor = toggle.color ?? scene.textColor;
  toggles.push(toggle);
  getById(sectionId).append(createNode("label", toggle.checkbox, ...label));
}

// Pointer

const activePointers = new Map(); // The last screen position by pointer id.
let dragDistancePx = 0;
let lastClick = null; // { x, y } in metres, and the selection that it made.

canvas.onpointerdown = (event) => {
  if (event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  dragDistancePx = activePointers.size ? Infinity : 0; // A pinch is never a click.
  activePointers.set(event.pointerId, [event.clientX, event.clientY]);
};
canvas.onpointermove = ({ pointerId, clientX, clientY }) => {
  pointerPosition = [clientX, clientY];
  if (activePointers.has(pointerId)) {
    const [previousX, previousY] = activePointers.get(pointerId);
    const otherPointer = [...activePointers].find(([id]) => id !== pointerId)?.[1];
    activePointers.set(pointerId, [clientX, clientY]);
    dragDistancePx += Math.hypot(clientX - previousX, clientY - previousY);
    panBy((clientX - previousX) / activePointers.size, (clientY - previousY) / activePointers.size);
    if (otherPointer) {
      const [otherX, otherY] = otherPointer;
      const measurePinch = (x, y) => Math.max(1, Math.hypot(x - otherX, y - otherY));
      const factor = measurePinch(clientX, clientY) / measurePinch(previousX, previousY);
      zoomBy(factor, (clientX + otherX) / 2, (clientY + otherY) / 2);
    }
  }
  updateCoordinates();
};
canvas.onpointerup = ({ pointerId, clientX, clientY }) => {
  const isClick = activePointers.delete(pointerId) && dragDistancePx < 5;
  if (!isClick) return;
  pointerPosition = [clientX, clientY]; // A tap sends no move event.
  const [x, y] = screenToScene(clientX, clientY);
  const isRepeat = lastClick?.selection === selection && Math.hypot(x - lastClick.x, y - lastClick.y) * currentViewport.scale < 2;
  selectAt(x, y, isRepeat);
  lastClick = { x, y, selection };
  revealPosition(clientX, clientY);
};
// Otherwise a tap also clicks whatever its selection has opened under the finger.
canvas.addEventListener("touchend", (event) => event.preventDefault());
canvas.onpointercancel = (event) => activePointers.delete(event.pointerId);
canvas.onwheel = (event) => {
  event.preventDefault();
  // Some browsers report lines instead of pixels, and a touchpad pinch arrives as small steps with ctrlKey set.
  const sensitivity = event.deltaMode ? 0.06 : event.ctrlKey ? 0.01 : 0.002;
  zoomBy(Math.exp(-event.deltaY * sensitivity), event.clientX, event.clientY);
};

// Keyboard

function clearSelection() {
  currentFinding = null;
  updateFindingPanel();
  setSelection(null);
}

function focusSearch() {
  getById("controls").open = true;
  getById("search").select();
  getById("search").focus();
}

// Follows the selected lane's first successor, or its first predecessor.
function followLink(name) {
  const reference = selection?.layer[name][selection.line];
  if (reference) goToTarget(resolveReference(reference));
}

const KEY_BINDINGS = {
  ArrowLeft: () => panBy(80, 0),
  ArrowRight: () => panBy(-80, 0),
  ArrowUp: () => panBy(0, 80),
  ArrowDown: () => panBy(0, -80),
  "+": () => zoomBy(1.5),
  "=": () => zoomBy(1.5),
  "-": () => zoomBy(1 / 1.5),
  0: showAll,
  n: () => stepFinding(1),
  p: () => stepFinding(-1),
  f: () => followLink("firstSuccessors"),
  b: () => followLink("firstPredecessors"),
  "/": focusSearch,
  Escape: clearSelection,
};
// A slider or a list keeps the arrow keys only if the user reached it with Tab.
let tabbedControl = null;
addEventListener("keyup", ({ key }) => key === "Tab" && (tabbedControl = document.activeElement));
addEventListener("pointerdown", () => (tabbedControl = null));
addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (target.id === "search") return void (key === "Escape" && canvas.focus());
  const isForControl = target === tabbedControl && target.matches("select, [type=range]") && key.startsWith("Arrow");
  if (isForControl || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEY_BINDINGS, key)) return;
  event.preventDefault();
  KEY_BINDINGS[key]();
});

// Start

getById("fit").onclick = showAll;
getById("score").oninput = getById("finding-kind").onchange = applyFilters;
getById("previous").onclick = () => stepFinding(-1);
getById("next").onclick = () => stepFinding(1);
getById("close").onclick = () => setSelection(null);
// Not a form, which a notebook's sandbox would block.
getById("search").onkeydown = ({ key, target }) => {
  if (key === "Enter" && target.value.trim() && searchId(target.value.trim())) canvas.focus();
};
addEventListener("resize", () => (currentViewport.width && currentViewport.height ? requestRender() : fitViewport()));
addEventListener("pageshow", () => setTimeout(applyFilters)); // A browser restores controls after this event.

for (const kind of LEGEND_ORDER) {
  for (const layer of layers.filter((layer) => layer.kind === kind && layer.lineCount)) {
    layer.countNode = createNode("small");
    addVisibilityCheckbox("layers", layer, layer.label, layer.countNode);
  }
}
if (scene.orthophoto.length) {
  const decodeTile = async ({ corners, image }) => ({
    corners,
    bitmap: await createImageBitmap(new Blob([decodeArray(image, Uint8Array)])),
  });
  Promise.all(scene.orthophoto.map(decodeTile)).then((tiles) => {
    orthophoto.tiles = tiles;
    addVisibilityCheckbox("layers", orthophoto, "Orthophoto");
    requestRender();
  });
}
for (const category of scene.categories) addVisibilityCheckbox("categories", category, category.name);
for (const [kind, findings] of Map.groupBy(scene.findings, ({ kind }) => kind)) {
  getById("finding-kind").append(new Option(`${kind} (${findings.length.toLocaleString("en")})`, kind));
}
getById("findings").hidden = !scene.isValidated;
getById("controls").open = !NARROW_SCREEN.matches;
fitViewport();
applyFilters();
canvas.focus();
