// The overview: every model call and cell on one time axis. Bars that overlap in time go in separate lanes.

const canvas = byId("lanes");
const MOST_LANE_HEIGHT = 14;
const MOST_HEIGHT = 110;
const LEAST_BAR = 2;
const LEAST_DRAG = 4;

const timed = (...kinds) => nodes.filter((node) => kinds.includes(node.kind)).sort((a, b) => a.start - b.start);
const modelCalls = timed("turn", "call");
const codeRuns = timed("cell", "tool");
const modelLanes = assignLanes(modelCalls, 0);
const laneCount = Math.max(1, modelLanes + assignLanes(codeRuns, modelLanes));
const laneHeight = Math.min(MOST_LANE_HEIGHT, MOST_HEIGHT / laneCount);
const bars = [...modelCalls, ...codeRuns];

/** Puts each node in the first lane that is free. The lanes used are the most that ran at once. */
function assignLanes(sorted, firstLane) {
  const freeFrom = [];
  for (const node of sorted) {
    const free = freeFrom.findIndex((time) => time <= node.start);
    const lane = free < 0 ? freeFrom.length : free;
    freeFrom[lane] = node.own_end;
    node.lane = firstLane + lane;
  }
  return freeFrom.length;
}

function barEdges(node) {
  const left = fraction(node.start) * (canvas.clientWidth - LEAST_BAR); // Leaves room for a short bar at the very end.
  return [left, Math.max(left + LEAST_BAR, fraction(node.own_end) * (canvas.clientWidth - LEAST_BAR) - 1)];
}

/** Resolves a custom property, which a canvas cannot read, to the current theme's colour. */
function colourOf(name) {
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}

let picture = null; // The bars alone, so that moving the selection does not draw them all again.

function drawTimeline() {
  canvas.style.height = `${laneCount * laneHeight}px`;
  canvas.width = Math.max(1, canvas.clientWidth * devicePixelRatio);
  canvas.height = laneCount * laneHeight * devicePixelRatio;
  picture = new OffscreenCanvas(canvas.width, canvas.height);
  const pen = picture.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const colours = Object.fromEntries(["turn", "call", "cell", "tool", "failed"].map((name) => [name, colourOf(name)]));
  const isFailed = (node) => node.status === "failed";
  for (const node of [...bars.filter((bar) => !isFailed(bar)), ...bars.filter(isFailed)]) {
    const [left, right] = barEdges(node);
    if (right < 0 || left > canvas.clientWidth) continue;
    pen.fillStyle = colours[isFailed(node) ? "failed" : node.kind];
    pen.globalAlpha = state.matches?.has(node) === false ? 0.15 : node.status === "unfinished" ? 0.45 : 1;
    pen.fillRect(left, node.lane * laneHeight, right - left, laneHeight * 0.8);
  }
  shadeTimeline();
}

/** Shades the given stretch in pixels, or else the selected step's. */
function shadeTimeline(stretch) {
  const pen = canvas.getContext("2d");
  pen.reset();
  pen.drawImage(picture, 0, 0);
  const node = state.selected;
  if (!stretch && !node?.parent) return;
  const [left, right] = stretch ?? [node.start, node.end].map((time) => fraction(time) * canvas.clientWidth);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillStyle = pen.strokeStyle = colourOf("text");
  if (!stretch && node.lane !== undefined) {
    pen.strokeRect(left, node.lane * laneHeight + 0.5, barEdges(node)[1] - left, laneHeight * 0.8 - 0.5);
  }
  pen.globalAlpha = 0.1;
  pen.fillRect(left, 0, right - left, canvas.clientHeight);
}

function wireTimeline({ onPick, onZoom }) {
  let from = null;
  const timeAt = (x) => state.span[0] + (x / canvas.clientWidth) * (state.span[1] - state.span[0]);
  const stretch = (event) => [from, Math.min(Math.max(event.offsetX, 0), canvas.clientWidth)].sort((a, b) => a - b);
  canvas.addEventListener("pointerdown", (event) => {
    from = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => from !== null && shadeTimeline(stretch(event)));
  canvas.addEventListener("pointerup", (event) => {
    if (from === null) return;
    const [left, right] = stretch(event);
    from = null;
    shadeTimeline();
    if (right - left >= LEAST_DRAG) return onZoom([timeAt(left), timeAt(right)]);
    const lane = Math.floor(event.offsetY / laneHeight);
    const hit = bars.find((node) => node.lane === lane && barEdges(node)[0] <= right && left <= barEdges(node)[1] + 1);
    if (hit) onPick(hit);
  });
  byId("peak").textContent = `${modelLanes > 1 ? "up to " : ""}${counted(modelLanes, "model call")} at a time`;
}
