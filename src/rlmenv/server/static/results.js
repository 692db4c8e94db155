// Show what the REPL sends back: its opening, each cell's output, the ending and the variables.

import { byId, element } from "./dom.js";

const duration = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(2)} s`);

export function showStart({ observation }) {
  const { result, metadata, context_preview: preview } = observation;
  byId("cells").append(element("p.opening", result.stdout));
  if (metadata.task_id !== undefined) {
    byId("cells").prepend(element("h2.task-name", metadata.task_id));
    byId("cells").append(element("p.opening", "The context begins:"), element("pre.code.preview", preview));
  }
  byId("variables").replaceChildren();
  byId("helpers").textContent = `Ready to use: ${observation.available_variables.join(", ")}`;
  return observation.max_iterations;
}

export function showStep(cell, { observation, done }, settings) {
  const { result, metadata } = observation;
  cell.querySelector(".note").textContent = duration(result.execution_time);
  if (result.stdout) cell.append(element("pre.code.stdout", result.stdout));
  if (result.stderr) cell.append(element(`pre.code.stderr.${result.success ? "" : "bad"}`, result.stderr));
  if (done) byId("cells").append(ending(metadata, settings["expected answer"]));
  showVariables(observation);
}

function ending({ final_answer: answer, stop_reason: reason, outage, forfeit }, expected) {
  const notes = [
    expected === "" && "This episode had no expected answer to compare with.",
    expected && `Expected answer: ${expected}`,
    reason === "sandbox_lost" && "The code ended or froze its own sandbox. Restart the episode to get a new one.",
    forfeit && `The rubric cannot score this, so it counts as a failure: ${forfeit}`,
    outage && `The episode met an outage, so the reward does not count: ${outage}`,
  ].flatMap((note) => (note ? [element("p.remark", note)] : []));
  if (answer === null) return element("div.ending", element("b", `Ended with no answer (${reason})`), ...notes);
  return element("div.ending", element("b", "Final answer"), element("pre.code", answer), ...notes);
}

function showVariables({ result: { locals_snapshot: variables }, available_variables: names }) {
  const rows = Object.entries(variables).flatMap(([name, value]) => [element("dt", name), element("dd", value)]);
  byId("variables").replaceChildren(...rows);
  byId("helpers").textContent = `Helpers: ${names.filter((name) => !Object.hasOwn(variables, name)).join(", ")}`;
}
