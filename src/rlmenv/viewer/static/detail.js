// The header's totals, and everything about the selected step.

function drawHeader() {
  const last = roots.findLast((root) => root.kind === "run");
  document.title = `${trace.name} · rlmenv`;
  byId("file").textContent = ["rlmenv", trace.name, last?.model].filter(Boolean).join("  ·  ");
  byId("question").textContent = byId("question").title = trace.last_question?.task || "Trace";
  byId("notices").replaceChildren(...trace.notices.map((notice) => element("p", notice)));
  byId("notices").hidden = trace.notices.length === 0;
  const ending = last && (trace.last_question.stop_reason ?? "unfinished");
  const verdict = last?.texts.find(({ tone }) => tone === "right" || tone === "wrong")?.tone ?? "";
  const totals = [
    last && ["Ended", element(`span.${last.status}`, ending)],
    typeof last?.score?.value === "number" && ["Reward", element(`span.${verdict}`, rounded(last.score.value))],
    ["Model calls", whole(trace.usage.calls)],
    ["Tokens", whole(tokensOf(trace.usage))],
    ["Cost", trace.usage.cost],
    ["Time", duration(roots.reduce((total, root) => total + root.end - root.start, 0))],
  ];
  byId("totals").replaceChildren(...pairs(totals.filter(Boolean)));
}

function drawDetail() {
  const node = state.selected;
  const pane = byId("detail");
  passages = [];
  if (!node) return pane.replaceChildren();
  const cells = node.kind === "turn" ? node.children.filter((child) => child.kind === "cell") : [];
  const blocks = (owner, folded) => owner.texts.filter((text) => text.folded === folded).map(textBlock);
  const parts = [
    element(
      `div.detail-head.${node.kind}`,
      element("h2.label", node.label),
      node.status !== "ok" && element(`span.chip.${node.status}`, node.status),
      element("code.note", node.id),
      element("span.note.match"),
    ),
    element("dl.facts", ...pairs(factsOf(node))),
    ...blocks(node, false),
    node.score && element("div.scores", element("h3", "Reward"), element("ul", scoreItem(node.score))),
    ...cells.map((cell) => element("div.nested.cell", element("h3.label", cell.label), ...blocks(cell, false))),
    ...blocks(node, true),
  ];
  if (pane.contains(document.activeElement)) pane.focus({ preventScroll: true }); // What has the focus is about to go.
  pane.replaceChildren(...parts.filter(Boolean));
  pane.scrollTop = 0;
  showMatch(0);
}

function factsOf({ model, facts, usage, own_usage: own, start, end }) {
  const tokens = (used) => `${whole(used.input_tokens)} in, ${whole(used.output_tokens)} out`;
  const figures = [
    ["Time", `${duration(end - start)}, from ${duration(start)}`],
    usage.calls > 1 && ["Model calls", whole(usage.calls)],
    usage.calls > 0 && ["Tokens", tokens(usage)],
    usage.calls > 0 && ["Cost", usage.cost],
    own.calls > 0 && own.calls < usage.calls && ["This call alone", `${tokens(own)}; cost ${own.cost}`],
  ];
  return [model && ["Model", model], ...Object.entries(facts), ...figures].filter(Boolean);
}

const searchable = (selector, text) => addPassage(element(selector), text).body;

/** A long text shows its start, or the stretch round a match, until the reader asks for all of it. */
function textBlock({ title, text, tone, folded, gap }) {
  const heading = tone === "evidence" ? searchable("summary", title) : element("summary", title);
  const passage = addPassage(element("pre"), text);
  const block = element(`details.${tone}`, heading, gap && element("p.gap", trace.gaps[gap]), text && passage.body);
  block.open = !folded || passage.matches.length > 0;
  if (text.length > SHOWN_AT_FIRST) {
    const more = block.appendChild(element("button", `Show all ${counted(text.length, "character")}`));
    more.addEventListener("click", () => {
      showAll(passage);
      passage.body.tabIndex = -1;
      passage.body.focus({ preventScroll: true });
      more.remove();
    });
  }
  return block;
}

function scoreItem({ name, value, status, reason, children }) {
  const line = element(
    "div.score",
    searchable("span", name),
    status !== "scored" && element(`span.chip.${status}`, status),
    value !== null && element("b", rounded(value)),
  );
  const why = reason && searchable("p.note", reason);
  return element("li", line, why, children.length > 0 && element("ul", ...children.map(scoreItem)));
}
