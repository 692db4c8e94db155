// Drive one episode after another, for either page: start, step, say how things stand, and lose nothing unasked.

import { SessionLost } from "./connection.js";
import { ask } from "./dialogs.js";
import { byId } from "./dom.js";
import { addStep, beginLog, finishStep } from "./log.js";
import { connect, signIn } from "./server.js";

const RESTART = "Restart with changes";
const UNDO = "Undo changes";

let page;
let connection = null;
let episode = null; // {settings, steps, maxSteps, total, ending}
let activity = null; // "Starting…" or "Running…"
let settled = Promise.resolve(); // Resolves when that activity is over.

/**
 * `thePage` gives what differs between the pages:
 * - `load(name)` shows what the server offers. It is called again before each session, and keeps the user's work.
 * - `settings()` gives what the setup form shows, keyed by the `data-setting` names. `restore(settings)` puts it back.
 * - `resetArguments()` gives the data of a reset.
 * - `showStart(reply, settings)` shows a new episode, and gives its limit of steps if it has one.
 * - `afterReply(connection)`, if there is one, is awaited after each reset and step.
 * - `hasDraft()` says whether the page holds anything that the user wrote.
 */
export function wireEpisodes(thePage) {
  page = thePage;
  onSubmit("setup", start);
  byId("setup").addEventListener("input", showStatus);
  byId("sign-in").addEventListener("click", load);
  byId("undo-changes").addEventListener("click", async () => {
    if (!(await ask("Undo your changes?", "The form goes back to what this episode began with.", UNDO))) return;
    undoChanges();
    focusEditor(); // The button that had the focus is now hidden.
  });
  addEventListener("beforeunload", (event) => {
    if (document.querySelector(".cell") || page.hasDraft()) event.preventDefault();
  });
  load();
}

export function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

async function load() {
  showProblem(null);
  try {
    await page.load(await signIn());
    byId("sign-in").hidden = true;
    byId("columns").hidden = false;
  } catch (error) {
    showProblem(error);
    Object.assign(byId("sign-in"), { hidden: false, textContent: error.status === 401 ? "Sign in" : "Try again" });
  }
}

/** Starts an episode, after asking if that would end one that has work in it. Resolves to whether it started. */
export async function start() {
  if (hasWork() && !(await ask("End this episode and start another?", lossOfRestart(), "Start again"))) return false;
  return reset();
}

/**
 * Takes a step, and first starts an episode if there is none. Resolves to whether the step was taken.
 * `begin()` gives what to show of the action, and `show(cell, reply, settings)` adds what followed.
 * `onError(error)` is called if the step fails.
 */
export async function step(action, { begin, show, onError }) {
  if (activity || !(await readyForStep())) return false;
  const cell = addStep(episode.steps + 1, begin());
  return attempt("Running…", async () => {
    const reply = await connection.request("step", action).catch((error) => {
      if (error instanceof SessionLost) cell.querySelector(".note").textContent = "stopped";
      else cell.remove();
      onError(error);
      throw error;
    });
    episode.steps += 1;
    episode.total += Number(reply.reward);
    if (reply.done) episode.ending = "Episode finished";
    finishStep(cell, reply, episode);
    show(cell, reply, episode.settings);
    await page.afterReply?.(connection);
    // If both do not fit, as under a tall form, the step's result wins.
    for (const part of [byId("editor"), cell.lastElementChild]) part.scrollIntoView({ block: "nearest" });
  });
}

/** No step is taken while the form shows settings that the episode does not have. */
async function readyForStep() {
  if (episode?.ending) {
    showProblem(new Error(`${episode.ending}. Restart to take more steps.`));
    return false;
  }
  if (episode && changedSettings().length === 0) return true;
  const consequence = `${lossOfRestart()} Unless you cancel, your next step is then taken.`;
  const choice = hasWork() ? await ask(notApplied(), consequence, UNDO, RESTART) : RESTART;
  if (choice === UNDO) undoChanges();
  return choice === RESTART ? reset() : choice === UNDO;
}

async function reset() {
  if (activity === "Starting…") return false;
  try {
    page.resetArguments(); // A mistake in the form must not stop a running step.
  } catch (error) {
    showProblem(error);
    return false;
  }
  if (activity) connection.abandon(); // The only way to stop a step, and it ends the session.
  await settled;
  return attempt("Starting…", async () => {
    if (!connection?.isOpen) {
      await page.load(await signIn()); // The server may have been restarted with another action or other tasks.
      connection = await connect(showProblem);
    }
    const settings = page.settings();
    const reply = await connection.request("reset", page.resetArguments());
    beginLog(episode);
    episode = { settings, steps: 0, total: 0, ending: reply.done ? "Episode finished" : null };
    episode.maxSteps = page.showStart(reply, settings);
    await page.afterReply?.(connection);
    focusEditor();
    byId("cells").scrollIntoView({ block: "start" });
  });
}

function focusEditor() {
  [...byId("editor").elements].find((control) => control.checkVisibility()).focus({ preventScroll: true });
}

function attempt(name, work) {
  activity = name;
  showProblem(null);
  settled = (async () => {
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
  })();
  return settled;
}

const hasWork = () => activity === "Running…" || Boolean(episode?.steps && !episode.ending);

const lossOfRestart = () =>
  `A restart ${activity ? "stops the running step and " : ""}ends this episode, whose steps you can still read.`;

function changedSettings() {
  const shown = episode ? Object.entries(page.settings()) : [];
  return shown.filter(([name, value]) => value !== episode.settings[name]).map(([name]) => name);
}

const notApplied = () => `This episode does not have your new ${new Intl.ListFormat("en").format(changedSettings())}`;

function undoChanges() {
  page.restore(episode.settings);
  showStatus();
}

export function showProblem(error) {
  if (error instanceof SessionLost && episode) episode.ending ??= "Session ended";
  byId("problem").hidden = !error;
  byId("problem").textContent = error?.message ?? "";
  showStatus();
}

export function showStatus() {
  const changed = activity === "Starting…" ? [] : changedSettings();
  const progress = episode && `Step ${episode.steps}${episode.maxSteps ? ` of ${episode.maxSteps}` : ""}`;
  byId("status").textContent = activity ?? episode?.ending ?? progress ?? "No episode";
  byId("status").classList.toggle("good", Boolean(episode && !episode.ending));
  byId("changes").hidden = changed.length === 0;
  byId("changes-text").textContent = changed.length ? `${notApplied()}.` : "";
  for (const part of document.querySelectorAll("[data-setting]")) {
    part.classList.toggle("changed", changed.includes(part.dataset.setting));
  }
  byId("start").textContent = changed.length ? RESTART : episode ? "Restart episode" : "Start episode";
  byId("start").classList.toggle("primary", Boolean(!episode || episode.ending || changed.length));
  // A button that is really disabled loses the keyboard's focus.
  byId("start").ariaDisabled = activity === "Starting…";
  byId("run").ariaDisabled = Boolean(activity || episode?.ending);
}
