// The form that describes an episode: one of the server's tasks, or a context, task and expected answer of your own.

import { ask } from "./dialogs.js";
import { byId, counted, element } from "./dom.js";
import { showProblem, showStatus } from "./episodes.js";
import { readFiles } from "./files.js";
import { chosenTask, chooseTask, loadTasks } from "./tasks.js";

const LONGEST_EDITABLE_PASTE = 200_000; // A text box with much more than this makes the page crawl.
const PREVIEW_LENGTH = 1500;
const EXAMPLE_CELL = 'damaged = [line for line in context.splitlines() if "DAMAGED" in line]\ndamaged';

let files = [];

export function wireSetup() {
  byId("setup").addEventListener("input", ({ target }) => target.id === "files" || refresh());
  byId("choose").addEventListener("click", () => byId("files").click());
  byId("unload").addEventListener("click", unload);
  byId("example").addEventListener("click", fillExample);
  byId("files").addEventListener("change", ({ target }) => {
    load([...target.files]);
    target.value = "";
  });
  byId("context").addEventListener("paste", (event) => {
    const { value, selectionStart, selectionEnd } = event.target;
    const pasted = event.clipboardData.getData("text/plain").replace(/\r\n?/g, "\n");
    if (pasted.length <= LONGEST_EDITABLE_PASTE) return;
    event.preventDefault();
    const text = value.slice(0, selectionStart) + pasted + value.slice(selectionEnd);
    showContext([{ name: "Pasted text", text }]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") load([...event.dataTransfer.files]);
    });
  }
}

/** Offers the server's tasks, if it has any. They come first when they appear, unless the user has given a context. */
export async function offerTasks(environment) {
  const hasTasks = await loadTasks(environment);
  if (!hasTasks) byId("use-own").checked = true;
  else if (byId("sources").hidden && !hasOwnInput()) byId("use-served").checked = true;
  byId("sources").hidden = !hasTasks;
  refresh();
}

const ownSettings = () => ({
  context: files.length ? files : byId("context").value,
  task: byId("task").value,
  "expected answer": byId("expected").value,
});

export const settings = () => (byId("use-served").checked ? { "choice of task": chosenTask() } : ownSettings());

export const hasOwnInput = () => Object.values(ownSettings()).some(Boolean);

export function restoreSettings({ "choice of task": served, context, task, "expected answer": expected }) {
  if (served) {
    byId("use-served").checked = true;
    chooseTask(served);
    return refresh();
  }
  byId("task").value = task;
  byId("expected").value = expected;
  showContext(context);
}

/** The arguments of a reset. Empty ones are left out, so that the server's own defaults apply. */
export function resetArguments() {
  if (byId("use-served").checked) {
    if (!chosenTask()) throw new Error("Pick a task first, or choose Your own to give a context.");
    return chosenTask();
  }
  const byName = files.length > 1 && Object.fromEntries(files.map(({ name, text }) => [name, text]));
  const fields = {
    context: byName || (files[0]?.text ?? byId("context").value),
    task_prompt: byId("task").value,
    expected_answer: byId("expected").value,
  };
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== ""));
}

async function load(chosen) {
  const read = chosen.length > 0 && (await readFiles(chosen).catch(showProblem));
  if (!read) return;
  const loss = "The files take the place of the context that is in the form now.";
  if (!ownSettings().context || (await ask("Replace the context?", loss, "Replace"))) showContext(read);
}

async function unload() {
  if (await ask("Remove the context?", "The page keeps no copy of it.", "Remove")) showContext("");
}

/** Shows typed text, or a list of files, as the context. */
function showContext(context) {
  files = Array.isArray(context) ? context : [];
  const line = ({ name, text }) => element("li", element("span", name), element("span.note", size(text)));
  byId("use-own").checked = true;
  byId("context").value = files.length ? "" : context;
  byId("context").hidden = files.length > 0;
  byId("loaded").hidden = files.length === 0;
  byId("loaded-files").replaceChildren(...files.map(line));
  byId("loaded-preview").textContent = files[0]?.text.slice(0, PREVIEW_LENGTH) ?? "";
  showProblem(null);
  refresh();
}

function refresh() {
  const typed = byId("context").value;
  const notes = files.filter(({ guess }) => guess).map(({ name, guess }) => `${name} ${guess}.`);
  if (files.length > 1) notes.unshift("context is a dict from file name to text.");
  byId("context-note").textContent = typed ? size(typed) : notes.join(" ");
  byId("served").hidden = !byId("use-served").checked;
  byId("own").hidden = byId("use-served").checked;
  showStatus();
}

/** As Python counts them: a surrogate pair is one character. */
const size = (text) => counted(text.length - (text.match(/[\ud800-\udbff]/g)?.length ?? 0), "character");

async function fillExample() {
  const ports = ["Bergen", "Cadiz", "Gdansk", "Leith", "Piraeus"];
  const crate = (n) => `crate ${1000 + n}  ${ports[(n * 7) % 5]}  ${40 + ((n * 37) % 60)} kg`;
  const context = Array.from({ length: 2000 }, (_, n) => crate(n) + (n === 1337 ? "  DAMAGED" : "")).join("\n");
  const example = { context, task: "What is the number of the damaged crate?", "expected answer": "2337" };
  const overwrites = Object.entries(ownSettings()).some(([name, value]) => value && value !== example[name]);
  const loss = "It takes the place of your context, task and expected answer.";
  if (overwrites && !(await ask("Load the example?", loss, "Replace"))) return;
  restoreSettings(example);
  byId("code").value ||= EXAMPLE_CELL;
  byId("code").focus();
}
