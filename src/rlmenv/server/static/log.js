// Show the steps of an episode, and the reward tree of the last one.

import { byId, counted, element } from "./dom.js";
import { isObject } from "./json.js";

const number = (value) => String(Number.isInteger(value) ? value : Number(Number(value).toPrecision(4)));
const sign = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

/** Empties the log for a new episode. The steps of the `previous` one are folded away, and stay readable. */
export function beginLog(previous) {
  if (byId("cells").querySelector(".cell")) {
    const name = `Episode ${byId("earlier").children.length + 1}`;
    const summary = element("summary", `${name}: ${totalOf(previous)}`);
    byId("earlier").append(element("details", summary, element("div.stack", ...byId("cells").children)));
  }
  byId("cells").replaceChildren();
  byId("reward").replaceChildren(element("p.note", "Each step is scored here."));
}

/** Adds a running step to the log. */
export function addStep(step, action) {
  const head = element("div.cell-head", element("b", `Step ${step}`), element("span.note", "running…"));
  const cell = element("article.panel.cell", head, action);
  byId("cells").append(cell);
  return cell;
}

export function finishStep(cell, { observation, reward, done }, episode) {
  cell.querySelector(".note").textContent = "";
  const chip = element(`span.chip.${sign(reward)}`, reward === null ? "no reward" : `reward ${number(reward)}`);
  cell.querySelector(".cell-head").append(done ? element("b", "done") : "", chip);
  byId("reward").replaceChildren(rewardTree(reward, observation.metadata ?? {}), element("p.note", totalOf(episode)));
}

const totalOf = ({ total, steps }) => `${number(total)} in all, over ${counted(steps, "step")}`;

function rewardTree(reward, { scores, failed_scores: failed }) {
  // An environment may keep anything in its metadata, under these names too.
  const entries = (value) => (isObject(value) ? Object.entries(value) : []);
  const values = new Map(entries(scores).filter(([path, value]) => path && (value === null || Number.isFinite(value))));
  const failures = new Map(entries(failed));
  const rootFailure = [...failures].find(([path]) => !values.has(path));
  const branch = (parent) => {
    const paths = [...values.keys()].filter((path) => parentOf(path, values) === parent);
    const item = (path) => {
      const name = parent ? path.slice(parent.length + 1) : path;
      const line = scoreLine(name, values.get(path) ?? "skipped", failures.has(path), failures.get(path));
      return element("li", ...line, branch(path));
    };
    return paths.length > 0 && element("ul", ...paths.map(item));
  };
  const root = scoreLine("this step", reward ?? "none", Boolean(rootFailure), rootFailure?.[1]);
  return element("div.scores", ...root, branch(""));
}

/** The longest dotted prefix that is a component itself. */
function parentOf(path, values) {
  for (let end = path.lastIndexOf("."); end > 0; end = path.lastIndexOf(".", end - 1)) {
    if (values.has(path.slice(0, end))) return path.slice(0, end);
  }
  return "";
}

function scoreLine(name, value, hasFailed, reason) {
  const shown = typeof value === "string" ? element("span.note", value) : element(`b.${sign(value)}`, number(value));
  const line = element("div.score", element("span", name), hasFailed && element("span.chip.bad", "failed"), shown);
  return [line, reason && element("p.note", reason)];
}
