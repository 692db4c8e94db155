// Drive one episode after another.

import { Connection, SessionLost, TokenNeeded } from "./connection.js";
import { byId } from "./dom.js";
import { remember, restore, wireEditor } from "./editor.js";
import { addCell, showStart, showStep } from "./results.js";
import { resetArguments, wireSetup } from "./setup.js";

let token = ""; // In memory only, never in storage or in an address.
let connection = null;
let episode = null; // {steps, maxSteps, total, ending, isStale}
let activity = null; // "starting" or "running"

async function start() {
  if (activity === "starting") return false;
  if (activity === "running") {
    connection.abandon(); // The only way to stop a cell, and it ends the session.
    episode.ending = "Session ended";
  }
  return attempt("starting", async () => {
    if (!connection?.isOpen) connection = await connect();
    const reply = await connection.request("reset", resetArguments());
    episode = { steps: 0, maxSteps: reply.observation.max_iterations, total: 0, ending: null, isStale: false };
    showStart(reply);
    byId("code").focus();
  });
}

async function run() {
  const code = byId("code").value;
  if (activity || !code.trim()) return;
  if (episode?.ending) return showProblem(new Error(`${episode.ending}. Restart it to run more cells.`));
  if (!episode && !(await start())) return;
  remember(code);
  const cell = addCell(episode.steps + 1, code);
  const ran = await attempt("running", async () => {
    const reply = await connection.request("step", { code });
    episode.steps = reply.observation.iteration;
    episode.total += Number(reply.reward);
    if (reply.done) episode.ending = "Episode finished";
    showStep(cell, reply, episode.total);
  });
  if (!ran) {
    cell.remove();
    restore(code);
  }
  byId("editor").scrollIntoView({ block: "nearest" });
}

async function attempt(name, work) {
  activity = name;
  showProblem(null);
  try {
    await work();
    return true;
  } catch (error) {
    showProblem(error);
    return false;
  } finally {
    activity = null;
    showStatus();
  }
}

async function connect() {
  for (;;) {
    try {
      return await Connection.open(token, showProblem);
    } catch (error) {
      if (!(error instanceof TokenNeeded)) throw error;
      token = await askForToken(token ? "That token was refused." : "It is the one given to rlmenv serve --token.");
      if (!token) throw new Error("This server runs nothing without its token.");
    }
  }
}

function askForToken(note) {
  const dialog = byId("token-dialog");
  byId("token-note").textContent = note;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(dialog.returnValue ? byId("token").value.trim() : "");
      byId("token").value = "";
    };
  });
}

function showProblem(error) {
  if (error instanceof SessionLost && episode) episode.ending = "Session ended";
  byId("problem").hidden = !error;
  byId("problem").textContent = error?.message ?? "";
  showStatus();
}

function showStatus() {
  const progress = episode && (episode.ending ?? `Step ${episode.steps} of ${episode.maxSteps}`);
  byId("status").textContent = { starting: "Starting…", running: "Running…" }[activity] ?? progress ?? "No episode";
  byId("status").classList.toggle("good", Boolean(episode && !episode.ending));
  byId("start").textContent = episode?.isStale ? "Restart with changes" : episode ? "Restart episode" : "Start episode";
  byId("start").classList.toggle("primary", Boolean(episode?.ending || episode?.isStale));
  byId("start").disabled = activity === "starting";
  byId("run").disabled = Boolean(activity || episode?.ending);
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

wireSetup({
  onError: showProblem,
  onChange() {
    if (episode) episode.isStale = true;
    showProblem(null);
  },
});
wireEditor();
onSubmit("setup", start);
onSubmit("editor", run);
byId("token-cancel").addEventListener("click", () => byId("token-dialog").close());
