// The code box: its keys and its history.

import { byId } from "./dom.js";
import { indentOnTab, submitOnShiftEnter } from "./keys.js";

const box = byId("code");
const history = [];
let position = 0;

export function wireEditor() {
  submitOnShiftEnter(byId("editor"));
  indentOnTab(box);
  box.addEventListener("keydown", (event) => {
    const direction = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (direction && !event.isComposing && !event.shiftKey) recall(event, direction);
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
