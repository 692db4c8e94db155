// Show what the server sends back: cells, variables and the reward tree.

import { byId, counted, element } from "./dom.js";

const number = (value) => String(Number(Number(value).toPrecision(4)));
const duration = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(2)} s`);
const sign = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

export function showStart({ observation }) {
  byId("cells").replaceChildren(element("p.opening", observation.result.stdout));
  byId("reward").replaceChildren(element("p.note", "Each step is scored here."));
  byId("variables").replaceChildren();
  byId("helpers").textContent = `Ready to use: ${observation.available_variables.join(", ")}`;
}

/** Adds a running cell to the log. */
export function addCell(step, code) {
  const head = element("div.cell-head", element("b", `Step ${step}`), element("span.note", "running…"));
  const cell = element("article.panel.cell", head, element("pre.code.source", code));
  byId("cells").append(cell);
  return cell;
}

export function showStep(cell, { observation, reward, done }, episodeReturn) {
  const { result, metadata } = observation;
  const scored = reward !== null && element(`span.chip.${sign(reward)}`, `reward ${number(reward)}`);
  cell.querySelector(".note").replaceWith(element("span.note", duration(result.execution_time)), scored || "");
  if (result.stdout) cell.append(element("pre.code.stdout", result.stdout));
  if (result.stderr) cell.append(element(`pre.code.stderr.${result.success ? "" : "bad"}`, result.stderr));
  if (done) byId("cells").append(ending(metadata));
  showVariables(observation);
  showReward(reward, episodeReturn, observation.iteration, metadata);
}

function ending({ final_answer: answer, stop_reason: reason, outage, forfeit }) {
  const notes = [
    reason === "sandbox_lost" && "The code ended or froze its own sandbox. Restart the episode to get a new one.",
    forfeit && `The rubric cannot score this, so it counts as a failure: ${forfeit}`,
    outage && `The episode met an outage, so the reward does not count: ${outage}`,
  ].flatMap((note) => (note ? [element("p", note)] : []));
  if (answer === null) return element("div.ending", element("b", `Ended with no answer (${reason})`), ...notes);
  return element("div.ending", element("b", "Final answer"), element("pre.code", answer), ...notes);
}

function showVariables({ result: { locals_snapshot: variables }, available_variables: names }) {
  const rows = Object.entries(variables).flatMap(([name, value]) => [element("dt", name), element("dd", value)]);
  byId("variables").replaceChildren(...rows);
  byId("helpers").textContent = `Helpers: ${names.filter((name) => !Object.hasOwn(variables, name)).join(", ")}`;
}

function showReward(reward, episodeReturn, steps, { scores = {}, failed_scores: failed = {} }) {
  const values = new Map(Object.entries(scores));
  const failures = new Map(Object.entries(failed));
  const rootFailure = [...failures].find(([path]) => !values.has(path));
  const branch = (parent) => {
    const paths = [...values.keys()].filter((path) => parentOf(path, values) === parent);
    const item = (path) => {
      const name = parent ? path.slice(parent.length + 1) : path;
      return element("li", ...scoreLine(name, values.get(path), failures.has(path), failures.get(path)), branch(path));
    };
    return paths.length > 0 && element("ul", ...paths.map(item));
  };
  const root = scoreLine("this step", reward, Boolean(rootFailure), rootFailure?.[1]);
  byId("reward").replaceChildren(
    element("div.scores", ...root, branch("")),
    element("p.note", `${number(episodeReturn)} in all, over ${counted(steps, "step")}`),
  );
}

/** The longest dotted prefix that is a component itself. */
function parentOf(path, values) {
  for (let end = path.lastIndexOf("."); end > 0; end = path.lastIndexOf(".", end - 1)) {
    if (values.has(path.slice(0, end))) return path.slice(0, end);
  }
  return "";
}

function scoreLine(name, value, hasFailed, reason) {
  const shown = value === null ? element("span.note", "skipped") : element(`b.${sign(value)}`, number(value));
  const line = element("div.score", element("span", name), hasFailed && element("span.chip.bad", "failed"), shown);
  return [line, reason && element("p.note", reason)];
}
