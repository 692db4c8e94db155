// The questions that a page asks before it goes on.

import { element } from "./dom.js";

/** Resolves to the label of the button that was pressed, or to "" for Cancel and Escape. */
function showDialog(heading, note, labels, ...controls) {
  const button = (label) => Object.assign(element("button", label), { value: label });
  const buttons = labels.map(button);
  buttons.at(-1).classList.add("primary");
  // With no control to type in, Cancel gets the focus, so a stray Enter or space loses nothing.
  const cancel = Object.assign(element("button", "Cancel"), { type: "button", onclick: () => dialog.close() });
  const form = element("form", element("h2", heading), element("p", note), ...controls);
  form.append(element("div.actions", cancel, ...buttons));
  form.method = "dialog";
  const dialog = Object.assign(element("dialog", form), { ariaLabel: heading });
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
  });
}

/** Resolves to the chosen label, or to "" if the user cancels. */
export const ask = (question, consequence, ...labels) => showDialog(question, consequence, labels);

/** Resolves to the token, or to "" if the user cancels. */
export async function askForToken(note) {
  const box = Object.assign(element("input"), { id: "token", type: "password", autocomplete: "off", required: true });
  const label = Object.assign(element("label", "Token"), { htmlFor: "token" });
  return (await showDialog("This server needs a token", note, ["Sign in"], label, box)) && box.value.trim();
}
