// What the mouse and the keyboard do.

const search = byId("search");

function select(node) {
  if (!node) return;
  if (state.kept?.has(node) === false) clearFilter();
  state.selected = node;
  if (node.row < 0) {
    for (let above = node.parent; above; above = above.parent) setOpen(above, true);
    listRows();
  }
  scrollToRow(node);
  drawTree();
  drawDetail();
  shadeTimeline();
  rememberPlace();
}

let placeTimer;

/** Keeps the step's id in the address. Browsers refuse to change that as fast as a key repeats. */
function rememberPlace() {
  clearTimeout(placeTimer);
  placeTimer = setTimeout(() => history.replaceState(null, "", `#${encodeURIComponent(state.selected.id)}`), 300);
}

const nodeInAddress = () => nodes.find((node) => `#${encodeURIComponent(node.id)}` === location.hash);

function applyFilter(errorsOnly = state.errorsOnly) {
  setFilter(search.value.trim(), errorsOnly);
  const found = state.matches && [...state.matches];
  byId("found").textContent = found ? counted(found.length, "step") : "";
  byId("errors").setAttribute("aria-pressed", errorsOnly);
  drawTimeline();
  if (found?.length === 0) {
    drawTree();
    drawDetail();
  } else select(!found || state.matches.has(state.selected) ? state.selected : found[0]);
}

function clearFilter() {
  search.value = "";
  applyFilter(false);
}

function fold(chosen, open) {
  for (const node of chosen) setOpen(node, open);
  listRows();
  let shown = state.selected;
  while (shown && shown.row < 0) shown = shown.parent;
  if (shown !== state.selected) select(shown);
  drawTree();
}

function setFoldButton(expands) {
  state.foldExpands = expands;
  byId("fold").textContent = expands ? "Expand" : "Collapse";
}

function zoom(span) {
  state.span = span;
  byId("zoom").setAttribute("aria-pressed", span !== wholeSpan);
  drawTimeline();
  drawTree();
}

function toggleZoom() {
  if (state.span !== wholeSpan || !state.selected) return zoom(wholeSpan);
  const { start, end } = state.selected;
  zoom([start, Math.max(end, start + 0.001)]);
}

function toggleTheme() {
  const root = document.documentElement.style;
  const isDark = root.colorScheme ? root.colorScheme === "dark" : systemIsDark.matches;
  root.colorScheme = isDark ? "light" : "dark";
  drawTimeline();
}

const move = (rows) => select(state.rows[Math.min(Math.max(state.selected.row + rows, 0), state.rows.length - 1)]);

function nextMatch(direction) {
  if (!state.matches?.size) return;
  if (document.activeElement === search) tree.focus(); // In the box, the next `n` would be a letter of the search.
  if (showMatch(currentMatch + direction)) return revealDetail();
  nextMatchingStep(direction);
  if (direction < 0) showMatch(matchCount() - 1);
}

function nextMatchingStep(direction) {
  if (!state.matches?.size) return;
  select(neighbour([...state.matches], direction));
  revealDetail();
}

/** On a narrow screen the details lie below the tree. */
const revealDetail = () => byId("detail").scrollIntoView({ block: "nearest" });

const TREE_KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  PageDown: () => move(rowsPerPage()),
  PageUp: () => move(-rowsPerPage()),
  End: () => move(Infinity),
  Home: () => move(-Infinity),
  ArrowRight: (node) => isBranch(node) && (isOpen(node) ? move(1) : fold([node], true)),
  ArrowLeft: (node) => (isBranch(node) && isOpen(node) ? fold([node], false) : select(node.parent)),
  Enter: (node, event) => (state.pattern ? nextMatch(event.shiftKey ? -1 : 1) : fold([node], !isOpen(node))),
};
const PAGE_KEYS = {
  j: () => move(1),
  k: () => move(-1),
  n: () => nextMatch(1),
  N: () => nextMatch(-1),
  s: () => nextMatchingStep(1),
  S: () => nextMatchingStep(-1),
  e: () => select(neighbour(failures, 1)),
  E: () => select(neighbour(failures, -1)),
  z: toggleZoom,
  t: toggleTheme,
  "/": () => (search.focus(), search.select()),
  "?": () => byId("keys").togglePopover(),
  Escape: () => (byId("keys").hidePopover(), clearFilter(), tree.focus()),
};
const SEARCH_KEYS = {
  Enter: (_, event) => nextMatch(event.shiftKey ? -1 : 1),
  ArrowDown: () => tree.focus(),
  Escape: PAGE_KEYS.Escape,
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || !state.selected) return;
  const inTree = event.target === tree || event.target === document.body;
  const action = (event.target === search ? SEARCH_KEYS : { ...PAGE_KEYS, ...(inTree && TREE_KEYS) })[event.key];
  if (!action) return;
  event.preventDefault();
  action(state.selected, event);
});

tree.addEventListener("click", (event) => {
  const node = nodes[event.target.closest(".row")?.dataset.index];
  if (node && (event.target.matches(".twisty") || event.detail === 2)) fold([node], !isOpen(node));
  else select(node);
});
tree.addEventListener("scroll", drawTree);
search.addEventListener("input", () => applyFilter());
byId("errors").addEventListener("click", () => applyFilter(!state.errorsOnly));
byId("zoom").addEventListener("click", toggleZoom);
byId("theme").addEventListener("click", toggleTheme);
byId("fold").addEventListener("click", () => {
  const open = state.foldExpands;
  setFoldButton(!open);
  fold(open ? nodes : nodes.filter((node) => node.parent), open);
});
addEventListener("hashchange", () => select(nodeInAddress()));
addEventListener("resize", () => (drawTimeline(), drawTree()));

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
systemIsDark.addEventListener("change", drawTimeline);

byId("errors").textContent = counted(failures.length, "error");
byId("errors").disabled = failures.length === 0;
setFoldButton(nodes.some((node) => node.children.length > 0 && !node.isOpen));
tree.parentElement.classList.toggle("unpriced", !nodes.some((node) => node.usage.cost_usd > 0));
drawHeader();
wireTimeline({ onPick: select, onZoom: zoom });
listRows();
drawTimeline();
drawTree();
select(nodeInAddress() ?? roots.at(-1));
tree.focus();
