// The trace, and what the reader has chosen to see of it.

const trace = JSON.parse(byId("trace").textContent);
const nodes = trace.nodes; // Depth first, so a parent comes before its children.
const roots = [];
const OPEN_ALL_BELOW = 200;
const LARGE_BATCH = 12;

nodes.forEach((node, index) => {
  node.index = index;
  node.parent = nodes[node.parent] ?? null;
  node.level = node.parent ? node.parent.level + 1 : 0;
  node.children = [];
  node.position = (node.parent?.children ?? roots).push(node);
});
for (const node of nodes) {
  const isBulky = node.children.length > LARGE_BATCH && node.kind === "cell";
  node.isOpen = nodes.length < OPEN_ALL_BELOW || !(isBulky || (node.kind === "run" && node.parent));
}

const failures = nodes.filter((node) => node.status === "failed");
const wholeSpan = [0, roots.reduce((end, root) => Math.max(end, root.end), 0.001)];

const state = {
  selected: null,
  pattern: null,
  errorsOnly: false,
  matches: null, // A Set, while a search or the error filter is on.
  kept: null, // The matches and their ancestors.
  rows: [],
  span: wholeSpan,
  foldExpands: false, // What the button that folds the whole tree does next.
};

function setFilter(query, errorsOnly) {
  // The search box turns a pasted line break into a space, so a space stands for any white space.
  const source = query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
  state.pattern = query ? new RegExp(source, "i") : null;
  state.errorsOnly = errorsOnly;
  state.matches = state.kept = null;
  if (query || errorsOnly) {
    state.matches = new Set((errorsOnly ? failures : nodes).filter((node) => !query || mentions(node, state.pattern)));
    state.kept = new Set();
    for (const match of state.matches) {
      for (let node = match; node && !state.kept.has(node); node = node.parent) state.kept.add(node);
    }
  }
  // A filtered tree folds on its own, so that clearing the filter brings back the tree as it was.
  for (const node of nodes) node.isOpenInFilter = true;
  listRows();
}

const scoreMentions = (score, pattern) =>
  pattern.test(`${score.name} ${score.reason ?? ""}`) || score.children.some((child) => scoreMentions(child, pattern));

const mentions = (node, pattern) =>
  pattern.test(`${node.label}\n${node.id}\n${node.model}`) ||
  node.texts.some(({ title, text, tone }) => pattern.test(text) || (tone === "evidence" && pattern.test(title))) ||
  (node.score && scoreMentions(node.score, pattern));

const isOpen = (node) => (state.kept ? node.isOpenInFilter : node.isOpen);
const isBranch = (node) => node.children.some((child) => !state.kept || state.kept.has(child));

function setOpen(node, open) {
  node[state.kept ? "isOpenInFilter" : "isOpen"] = open;
}

function listRows() {
  state.rows = [];
  for (const node of nodes) {
    const isShown = (!node.parent || (node.parent.row >= 0 && isOpen(node.parent))) && (state.kept?.has(node) ?? true);
    node.row = isShown ? state.rows.push(node) - 1 : -1;
  }
}

/** Where a moment lies in the visible span, from 0 to 1. */
const fraction = (time) => (time - state.span[0]) / (state.span[1] - state.span[0]);

/** The node after or before the selected one among `candidates`, wrapping round. */
function neighbour(candidates, direction) {
  const here = state.selected?.index ?? -1;
  if (direction > 0) return candidates.find((node) => node.index > here) ?? candidates[0];
  return candidates.findLast((node) => node.index < here) ?? candidates.at(-1);
}
