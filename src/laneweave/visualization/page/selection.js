// Selecting a line by a click, a link, its id or a finding, and the panels that describe it.
const HIT_RADIUS_PX = 8;
const MAX_LISTED_MATCH_COUNT = 8;
// A lower tier wins, and within a tier the nearest line. Detections cover the whole road, so they come late: otherwise
// no other layer could be selected.
const TIERS = { line: 0, area: 1, underArea: 2, trajectories: 3, detections: 4, coverage: 5 };

// Returns the visible lines near a position and the areas around it, best first.
function findTargetsAt(x, y) {
  const radius = HIT_RADIUS_PX / currentViewport.scale;
  // An overlay repeats a line of the map to within this distance, and wins the tie.
  const tolerance = Math.max(0.5 / currentViewport.scale, 0.03);
  const hits = [];
  for (const layer of layers.toReversed()) {
    for (let line = 0; line < layer.lineCount; line++) {
      if (!isVisible(layer, line) || !overlapsBox(layer, line, x, y, radius, radius)) continue;
      const [markerX, markerY] = getMidpoint(layer, line);
      const isMarker = layer === findingLayer;
      const distance = isMarker ? Math.hypot(x - markerX, y - markerY) : computeDistance(layer, line, x, y);
      if (distance <= radius && layer.kind !== "coverage") {
        const bonus = isMarker ? radius : layer.kind === "overlay" ? tolerance : 0;
        hits.push({ layer, line, tier: TIERS[layer.kind] ?? TIERS.line, distance: distance - bonus });
      } else if (isFilled(layer, line) && containsPoint(layer, line, x, y)) {
        hits.push({ layer, line, tier: TIERS[layer.kind] ?? TIERS.area, distance: 0 });
      }
    }
  }
  const isInsideArea = hits.some(
    ({ layer, line }) => layer.hasCategories && isFilled(layer, line) && containsPoint(layer, line, x, y),
  );
  for (const hit of isInsideArea ? hits : []) {
    if (hit.layer.kind === "lanes" || (hit.layer.kind === "truth" && hit.layer.color)) hit.tier = TIERS.underArea;
  }
  return hits.sort((a, b) => a.tier - b.tier || a.distance - b.distance);
}

// With `isRepeat`, selects what lies under the last click's target.
let clickRank = 0;
function selectAt(x, y, isRepeat) {
  const targets = findTargetsAt(x, y);
  clickRank = isRepeat ? (clickRank + 1) % Math.max(1, targets.length) : 0;
  const target = targets[clickRank] ?? null;
  const isFinding = target?.layer === findingLayer;
  if (isFinding) selectFinding(target.line);
  else setSelection(target);
}

// Returns the [label, value] rows of the details panel. A value is text, or a list of texts and [text, reference] links.
function describeLine({ layer, line }) {
  const lengthRows = countPoints(layer, line) > 1 ? [["length", `${computeLength(layer, line).toFixed(1)} m`]] : [];
  if (layer.kind === "trajectories") {
    return [["drive", scene.drives[line].name], ["frames", scene.drives[line].frames], ...lengthRows];
  }
  if (layer.kind === "coverage") return layer.details[line];
  if (layer.kind === "lanes") return [...layer.details[line], ...lengthRows];
  const scoreRows = layer.hasScores ? [["score", layer.scores[line].toFixed(2)]] : [];
  const commonRows = [["category", scene.categories[layer.categoryIds[line]].name], ...scoreRows, ...lengthRows];
  if (layer.kind !== "detections") return [...commonRows, ...layer.details[line]];
  let cumulativeLineCount = 0;
  const drive = scene.drives.find(({ lines }) => (cumulativeLineCount += lines) > line);
  return [...commonRows, ["drive", drive.name], ["frame", detectionFrames[line] + 1]];
}

function createNode(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children); // Strings become text nodes, never markup.
  return node;
}

function createLink(text, target) {
  return Object.assign(createNode("button", text), { className: "link", onclick: () => goToTarget(target) });
}

function createValueNode(value) {
  const createPart = (part) => (Array.isArray(part) ? createLink(part[0], resolveReference(part[1])) : part);
  return createNode("dd", ...(Array.isArray(value) ? value.map(createPart) : [value]));
}

function setSelection(target) {
  selection = target;
  getById("details").hidden = !selection;
  if (selection) {
    const rows = describeLine(selection).map(([label, value]) => [createNode("dt", label), createValueNode(value)]);
    getById("details-title").textContent = selection.layer.label;
    getById("details-rows").replaceChildren(...rows.flat());
  }
  requestRender();
}

// Selects a line and moves to it, clearing any filter that hides it.
function goToTarget(target) {
  revealTarget(target);
  setSelection(target);
  pointerPosition = null;
  focusOn(target);
}

// Findings

function listVisibleFindings() {
  return [...scene.findings.keys()].filter((line) => !findingKind || scene.findings[line].kind === findingKind);
}

function updateFindingPanel() {
  const lines = listVisibleFindings();
  const finding = scene.findings[currentFinding];
  const count = lines.length.toLocaleString("en");
  getById("finding-count").textContent = finding ? `${lines.indexOf(currentFinding) + 1} of ${count}` : count;
  getById("finding-text").textContent = finding ? `${finding.kind}, severity ${finding.severity}. ${finding.message}` : "";
}

function selectFinding(line) {
  currentFinding = line;
  const { reference } = scene.findings[line];
  if (reference) revealTarget(resolveReference(reference));
  updateFindingPanel();
  setSelection(reference && resolveReference(reference));
}

// `step` is 1 for the next finding, or -1 for the previous one.
function stepFinding(step) {
  const lines = listVisibleFindings();
  if (!lines.length) return;
  const index = lines.indexOf(currentFinding);
  selectFinding(lines.at(index < 0 ? Math.min(0, step) : (index + step) % lines.length));
  pointerPosition = null;
  focusOn({ layer: findingLayer, line: currentFinding });
}

// Search

// `query` is an id, optionally after "lane" or a category, since an element and a lane may have the same id.
function findTargetsById(query) {
  const matches = [];
  for (const layer of layers.toReversed()) {
    layer.ids.forEach((id, line) => {
      if (id === null || !query.endsWith(id)) return;
      const noun = layer.kind === "lanes" ? "lane" : scene.categories[layer.categoryIds[line]].name;
      const prefix = query.slice(0, query.length - id.length).toLowerCase();
      const suffix = layer.kind === "merged" || layer.kind === "lanes" ? "" : ` (${layer.label})`;
      if (prefix === "" || prefix === `${noun.toLowerCase()} `) matches.push({ layer, line, text: `${noun} ${id}${suffix}` });
    });
  }
  return matches;
}

// Returns whether there is a match.
function searchId(query) {
  const [first, ...others] = findTargetsById(query);
  const links = others.slice(0, MAX_LISTED_MATCH_COUNT).flatMap((match) => [" ", createLink(match.text, match)]);
  const status = !first ? [`No element or lane has the id ${query}`] : links.length ? ["Also:", ...links] : [];
  getById("search-status").replaceChildren(...status);
  if (first && NARROW_SCREEN.matches && !links.length) getById("controls").open = false;
  if (first) goToTarget(first);
  return Boolean(first);
}
