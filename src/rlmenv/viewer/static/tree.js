// The tree, with each step's bar beside it. Only the rows in view exist, so its size does not matter.

const ROW_HEIGHT = 28;
const INDENT = 14;
const SPARE_ROWS = 8;
const tree = byId("tree");

function drawTree() {
  byId("rows").style.height = `${state.rows.length * ROW_HEIGHT}px`;
  const first = Math.max(0, Math.floor(tree.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const shown = state.rows.slice(first, first + rowsPerPage() + 2 * SPARE_ROWS);
  byId("rows").replaceChildren(...(shown.length ? shown.map(treeRow) : [whyEmpty()]));
  byId("axis").replaceChildren(...state.span.map((time) => element("span", duration(time))));
  if (shown.includes(state.selected)) tree.setAttribute("aria-activedescendant", `row-${state.selected.index}`);
  else tree.removeAttribute("aria-activedescendant");
}

function whyEmpty() {
  const gaps = state.pattern ? Object.values(trace.gaps) : [];
  const nothing = gaps.length ? "Nothing on this page matches, but it does not have all the text." : "Nothing matches.";
  const lines = [state.matches ? nothing : "This trace has no events yet.", ...gaps];
  return element("div.note.empty", ...lines.map((line) => element("p", line)));
}

const rowsPerPage = () => Math.max(1, Math.floor(tree.clientHeight / ROW_HEIGHT));

/** Scrolls no further than it must, except that a match that is out of view comes to the middle. */
function scrollToRow(node) {
  byId("rows").style.height = `${state.rows.length * ROW_HEIGHT}px`;
  const top = node.row * ROW_HEIGHT;
  const nearest = Math.max(Math.min(tree.scrollTop, top), top + ROW_HEIGHT - tree.clientHeight);
  if (nearest === tree.scrollTop) return;
  tree.scrollTop = state.matches?.has(node) ? top - (tree.clientHeight - ROW_HEIGHT) / 2 : nearest;
}

function treeRow(node) {
  const name = element(
    "span.name",
    element("span.twisty", isBranch(node) && (isOpen(node) ? "▾" : "▸")),
    element("b.label", node.label),
    node.status !== "ok" && element(`span.chip.${node.status}`, node.status),
    isBranch(node) && !isOpen(node) && element("span.chip", whole(node.children.length)),
    element("span.preview", ...marked(node.preview, matchesIn(node.preview, state.pattern))),
  );
  name.style.paddingLeft = `min(${node.level * INDENT}px, 60%)`;
  const row = element(
    `div.row.${node.kind}.${state.matches?.has(node) === false ? "context" : ""}`,
    name,
    element("span.figure", node.usage.calls > 0 && whole(tokensOf(node.usage))),
    element("span.figure.cost", node.usage.calls > 0 && node.usage.cost),
    element("span.figure", duration(node.end - node.start)),
    track(node),
  );
  row.style.top = `${node.row * ROW_HEIGHT}px`;
  setAttributes(row, {
    id: `row-${node.index}`,
    role: "treeitem",
    "data-id": node.id,
    "data-index": node.index,
    "aria-level": node.level + 1,
    "aria-posinset": node.position,
    "aria-setsize": (node.parent?.children ?? roots).length,
    "aria-selected": node === state.selected,
    "aria-expanded": isBranch(node) ? isOpen(node) : null,
  });
  return row;
}

/** A solid bar for the step's own work. A turn's line runs on under the cells that it started. */
function track(node) {
  const bar = (classes, end) => {
    const [left, right] = [Math.max(0, fraction(node.start)), Math.min(1, fraction(end))];
    if (right < left) return null;
    const made = element(`i.${classes}`);
    made.style.left = `${left * 100}%`;
    made.style.width = `${(right - left) * 100}%`;
    return made;
  };
  const tail = node.end > node.own_end && bar("tail", node.end);
  return element("span.track", tail, bar(`bar.${node.status}`, node.own_end));
}
