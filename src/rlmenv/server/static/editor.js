// The code box: its keys and its history.

import { byId } from "./dom.js";

const box = byId("code");
const history = [];
let position = 0;

export function wireEditor() {
  box.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Enter" && (event.shiftKey || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      byId("editor").requestSubmit();
    } else if (event.key === "ArrowUp" || event.key === "ArrowDown") {
      recall(event, event.key === "ArrowUp" ? -1 : 1);
    }
  });
}

/** Moves `code` from the box to the history. */
export function remember(code) {
  position = history.push(code);
  if (box.value === code) box.value = "";
}

/** Gives back a cell that did not run, unless something else has been typed since. */
export function restore(code) {
  box.value ||= code;
}

function recall(event, direction) {
  const beyondCaret = direction < 0 ? box.value.slice(0, box.selectionStart) : box.value.slice(box.selectionEnd);
  if (!box.value) position = history.length;
  const isEdited = box.value !== (history[position] ?? "");
  const next = position + direction;
  if (isEdited || beyondCaret.includes("\n") || next < 0 || next > history.length) return;
  event.preventDefault();
  position = next;
  box.value = history[position] ?? "";
}
