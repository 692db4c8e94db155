// The search's matches in the details. All are counted, but only those near the reader's place are drawn.

const SHOWN_AT_FIRST = 20_000;
const MOST_MARKS = 500;

let passages = []; // The texts in the details, from top to bottom.
let currentMatch = 0; // Its number among the matches of all of them.

/** Fills `body` with `text`, or with the stretch round its first match, and adds it to `passages`. */
function addPassage(body, text) {
  const passage = { body, text, matches: matchesIn(text, state.pattern), shown: SHOWN_AT_FIRST };
  passages.push(passage);
  drawPassage(passage, 0);
  return passage;
}

/** Where a stretch of `size` among `total` starts, to have `place` well inside. It stays put while `place` does so. */
function stretchStart(place, size, total) {
  const margin = size / 5;
  const stride = size - 2 * margin;
  return Math.floor(Math.max(0, Math.min(Math.floor((place - margin) / stride) * stride, total - size)));
}

/** Draws what is round one of a passage's matches, unless that is drawn already, and gives the match's mark. */
function drawPassage(passage, number) {
  const { body, text, matches, shown } = passage;
  const from = stretchStart(matches[number]?.start ?? 0, shown, text.length);
  const first = stretchStart(number, MOST_MARKS, matches.length);
  const to = from + shown;
  const drawn = matches.slice(first, first + MOST_MARKS).filter(({ start }) => from <= start && start < to);
  if (passage.from !== from || passage.to !== to || passage.first !== first) {
    body.replaceChildren(from > 0 ? "…" : "", ...marked(text, drawn, from, to), to < text.length ? "…" : "");
  }
  Object.assign(passage, { from, to, first, number });
  return body.children[drawn.indexOf(matches[number])];
}

/** Draws the whole of a long passage, and keeps the reader's place in it. */
function showAll(passage) {
  const growsAbove = passage.from > 0;
  passage.shown = passage.text.length;
  const wasCurrent = passage.body.querySelector(".current");
  const mark = drawPassage(passage, passage.number);
  if (wasCurrent) mark.classList.add("current");
  if (growsAbove) centre(mark);
}

const matchCount = () => passages.reduce((total, { matches }) => total + matches.length, 0);

/** Brings the step's match with this number to the middle of the details. Gives false if there is no such match. */
function showMatch(number) {
  if (number < 0 || number >= matchCount()) return false;
  currentMatch = number;
  let index = 0;
  while (number >= passages[index].matches.length) number -= passages[index++].matches.length;
  byId("detail").querySelector(".current")?.classList.remove("current");
  const mark = drawPassage(passages[index], number);
  mark.classList.add("current");
  mark.closest("details")?.setAttribute("open", "");
  const place = `Match ${whole(currentMatch + 1)} of ${whole(matchCount())}`;
  const keys = element("span", "n: next match, s: next step");
  byId("detail").querySelector(".match").replaceChildren(keys, element("b", place));
  centre(mark);
  return true;
}

/** Scrolls the details alone. On a narrow screen, `scrollIntoView` would also take the search box out of view. */
function centre(mark) {
  const pane = byId("detail");
  const middle = (box) => box.top + box.height / 2;
  pane.scrollTop += middle(mark.getClientRects()[0]) - middle(pane.getBoundingClientRect());
}
