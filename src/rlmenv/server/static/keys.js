// The keys that both pages give to the boxes in which an action is written.

const INDENT = "    ";

/** Enter with Shift, Ctrl or ⌘ submits the form. */
export function submitOnShiftEnter(form) {
  form.addEventListener("keydown", (event) => {
    if (event.isComposing || event.key !== "Enter" || !(event.shiftKey || event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
}

/** The browser rounds a number beyond 2^53 when it steps it, so ↑ and ↓ leave such a number alone. */
export function keepLargeNumbers(parent) {
  parent.addEventListener("keydown", (event) => {
    const isLarge = Math.abs(event.target.valueAsNumber) > Number.MAX_SAFE_INTEGER;
    if (isLarge && ["ArrowUp", "ArrowDown"].includes(event.key)) event.preventDefault();
  });
}

/** Tab indents and Shift+Tab dedents. Straight after Escape, they move the focus as they do elsewhere. */
export function indentOnTab(box) {
  let mayLeave = false;
  for (const name of ["blur", "pointerdown"]) box.addEventListener(name, () => (mayLeave = false));
  box.addEventListener("keydown", (event) => {
    if (event.isComposing || event.key === "Shift") return;
    if (event.key === "Tab" && !(mayLeave || event.ctrlKey || event.altKey || event.metaKey)) {
      event.preventDefault();
      if (event.shiftKey) changeLines(box, (line) => line.replace(/^( {1,4}|\t)/, ""));
      else if (box.selectionStart < box.selectionEnd) changeLines(box, (line) => line && INDENT + line);
      else type(INDENT.slice((box.selectionStart - lineStart(box.value, box.selectionStart)) % INDENT.length));
    }
    mayLeave = event.key === "Escape";
  });
}

/** Changes each line that the selection touches, and keeps the same text selected. */
function changeLines(box, change) {
  const { value, selectionStart: start, selectionEnd: end } = box;
  const from = lineStart(value, start);
  const to = `${value}\n`.indexOf("\n", Math.max(start, end - 1));
  const before = value.slice(from, to).split("\n");
  const after = before.map(change);
  const text = after.join("\n");
  if (text.length === to - from) return;
  box.setSelectionRange(from, to);
  type(text);
  const newStart = start === from ? from : Math.max(from, start + after[0].length - before[0].length);
  box.setSelectionRange(newStart, Math.max(newStart, end + text.length - (to - from)));
}

const lineStart = (text, position) => text.slice(0, position).lastIndexOf("\n") + 1;

/** Replaces the selection. This old command is still the only edit that the browser's undo knows about. */
const type = (text) => document.execCommand(text ? "insertText" : "delete", false, text);
