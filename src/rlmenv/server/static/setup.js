// The form that describes an episode: its context, task and expected answer.

import { byId, counted, element } from "./dom.js";
import { readFiles } from "./files.js";

const LONGEST_EDITABLE_PASTE = 200_000; // A text box with much more than this makes the page crawl.
const PREVIEW_LENGTH = 1500;

let files = [];
let onChange;

export function wireSetup(callbacks) {
  onChange = callbacks.onChange;
  const load = (chosen) => chosen.length && readFiles(chosen).then(showFiles, callbacks.onError);
  byId("setup").addEventListener("input", (event) => event.target.id === "files" || changed());
  byId("choose").addEventListener("click", () => byId("files").click());
  byId("unload").addEventListener("click", () => showFiles([]));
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
    showFiles([{ name: "Pasted text", text: value.slice(0, selectionStart) + pasted + value.slice(selectionEnd) }]);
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

/** The arguments of a reset. Empty ones are left out, so that the server's own defaults apply. */
export function resetArguments() {
  const byName = files.length > 1 && Object.fromEntries(files.map(({ name, text }) => [name, text]));
  const fields = {
    context: byName || (files[0]?.text ?? byId("context").value),
    task_prompt: byId("task").value,
    expected_answer: byId("expected").value,
  };
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== ""));
}

function showFiles(chosen) {
  files = chosen;
  const line = ({ name, text }) => element("li", element("span", name), element("span.note", size(text)));
  byId("context").hidden = files.length > 0;
  byId("loaded").hidden = files.length === 0;
  byId("loaded-files").replaceChildren(...files.map(line));
  byId("loaded-preview").textContent = files[0]?.text.slice(0, PREVIEW_LENGTH) ?? "";
  changed();
}

function changed() {
  const typed = files.length ? "" : byId("context").value;
  const notes = files.filter(({ guess }) => guess).map(({ name, guess }) => `${name} ${guess}.`);
  if (files.length > 1) notes.unshift("context is a dict from file name to text.");
  byId("context-note").textContent = typed ? size(typed) : notes.join(" ");
  onChange();
}

/** As Python counts them: a surrogate pair is one character. */
const size = (text) => counted(text.length - (text.match(/[\ud800-\udbff]/g)?.length ?? 0), "character");

function fillExample() {
  const ports = ["Bergen", "Cadiz", "Gdansk", "Leith", "Piraeus"];
  const crate = (n) => `crate ${1000 + n}  ${ports[(n * 7) % 5]}  ${40 + ((n * 37) % 60)} kg`;
  const lines = Array.from({ length: 2000 }, (_, n) => crate(n) + (n === 1337 ? "  DAMAGED" : ""));
  byId("context").value = lines.join("\n");
  byId("task").value = "What is the number of the damaged crate?";
  byId("expected").value = "2337";
  byId("code").value ||= 'damaged = [line for line in context.splitlines() if "DAMAGED" in line]\ndamaged';
  showFiles([]);
  byId("code").focus();
}
