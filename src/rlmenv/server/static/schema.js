// The page for any environment: a form for its action, and whatever it sends back.

import { actionFields, readJson, readNumber } from "./action_form.js";
import { ask } from "./dialogs.js";
import { byId, element } from "./dom.js";
import { onSubmit, showProblem, step, wireEpisodes } from "./episodes.js";
import { formatJson, isObject } from "./json.js";
import { keepLargeNumbers, submitOnShiftEnter } from "./keys.js";
import { callRoute } from "./server.js";

const LONGEST_ONE_LINE = 70;

let fields = [];
let actionSchema = ""; // As text, to tell whether a restarted server has another.
let copiedJson = ""; // What the form held when the JSON box was last shown.
let hasTyped = false;

async function load(name) {
  const [schemas, about] = await Promise.all([
    callRoute("schema"),
    callRoute("metadata").catch(() => ({ name })), // An environment need not describe itself.
  ]);
  document.title = `${about.name} playground`;
  byId("name").textContent = about.name;
  byId("description").textContent = about.description ?? "";
  if (JSON.stringify(schemas.action) !== actionSchema) buildForm(schemas.action);
}

function buildForm(schema) {
  actionSchema = JSON.stringify(schema);
  byId("action-description").textContent = schema.description ?? "";
  fields = actionFields(schema, fields);
  // Every action has `metadata`, and few environments read it.
  const isRare = ({ name }) => name === "metadata";
  const rare = fields.filter(isRare).map(({ node }) => node);
  byId("fields").replaceChildren(...fields.filter((field) => !isRare(field)).map(({ node }) => node));
  if (rare.length) byId("fields").append(element("details", element("summary", "metadata"), ...rare));
  byId("as-json").checked ||= fields.every(isRare);
  showEditor();
}

/** Shows the form, or one box for the whole action. */
function showEditor() {
  const asJson = byId("as-json").checked;
  byId("fields").hidden = asJson;
  byId("action-json").hidden = !asJson;
  if (asJson) copyFormToJson();
}

/** JSON that the user has edited is replaced only if the form has changed too, and only after asking. */
async function copyFormToJson() {
  const box = byId("action-json");
  const [before, now] = [copiedJson, formatJson(readFields().action)];
  copiedJson = now;
  const isEdited = ![before, now, ""].includes(box.value);
  const loss = "The form has changed since you edited the JSON. Cancel keeps the JSON as you wrote it.";
  if (!isEdited || (now !== before && (await ask("Replace your JSON with the form's?", loss, "Replace")))) {
    box.value = now;
  }
}

/** Gives the action, and the errors of any fields that cannot be read, shaped like the server's. */
function readFields() {
  const entries = [];
  const errors = [];
  for (const { name, read } of fields) {
    try {
      entries.push([name, read()]);
    } catch (error) {
      errors.push({ loc: [name], msg: error.message });
    }
  }
  return { action: Object.fromEntries(entries.filter(([, value]) => value !== undefined)), errors };
}

function readAction() {
  if (byId("as-json").checked) return readObject("action-json", "The action");
  const { action, errors } = readFields();
  if (errors.length) throw Object.assign(new Error(`Invalid action: ${errors[0].loc}: ${errors[0].msg}`), { errors });
  return action;
}

/** The server fills in defaults itself, because a schema cannot state every one exactly. */
function withoutDefaults(action) {
  const untouched = byId("as-json").checked ? [] : fields.filter((field) => field.isAtDefault());
  return Object.fromEntries(Object.entries(action).filter(([key]) => !untouched.some(({ name }) => name === key)));
}

function readObject(id, what) {
  const value = named(what, () => readJson(byId(id))) ?? {};
  if (!isObject(value)) throw new Error(`${what}: This must be a JSON object, such as {"name": 1}.`);
  return value;
}

function named(what, read) {
  try {
    return read();
  } catch (error) {
    throw new Error(`${what}: ${error.message}`);
  }
}

function showFieldErrors({ errors = [] }) {
  const about = (name) => errors.filter(({ loc }) => loc[0] === name);
  const line = ({ loc, msg }) => (loc.length > 1 ? `${loc.slice(1).join(".")}: ${msg}` : msg);
  for (const { name, showError } of fields) showError(about(name).map(line).join("\n"));
  const first = fields.find(({ name }) => about(name).length);
  first?.node.closest("details")?.setAttribute("open", "");
  first?.control.focus();
}

function takeStep() {
  let action;
  try {
    action = readAction();
  } catch (error) {
    showFieldErrors(error);
    return showProblem(error);
  }
  showFieldErrors({});
  const begin = () => {
    document.querySelector("#fields input:focus")?.select(); // What is typed next replaces what was sent.
    return dataList(action, "action");
  };
  const show = (cell, { observation }) => cell.append(dataList(observation, "observation"));
  step(withoutDefaults(action), { begin, show, onError: showFieldErrors });
}

function resetArguments() {
  const seed = named("The seed", () => readNumber(byId("seed")));
  return { ...readObject("arguments", "The other arguments"), ...(seed !== undefined && { seed }) };
}

function showStart({ observation }) {
  const head = element("div.cell-head", element("b", "Reset"));
  byId("cells").append(element("article.panel.first", head, dataList(observation, "observation")));
}

async function showState(connection) {
  const shown = await connection.request("state").then(
    (state) => dataList(state, "state"),
    (error) => {
      if (!connection.isOpen) throw error;
      return element("p.note.bad", error.message);
    },
  );
  byId("state").replaceChildren(shown);
}

/** Lists an object's fields. Its metadata, which repeats the reward tree, comes last and folded. */
function dataList(data, kind) {
  const { metadata, ...others } = data;
  const rows = Object.entries(isObject(metadata) ? others : data).map(([name, value]) => [name, asText(value)]);
  const keys = isObject(metadata) && Object.keys(metadata).join(", ");
  if (keys) rows.push(["metadata", element("details", element("summary", keys), asText(metadata))]);
  return element(`dl.data.${kind}`, ...rows.flatMap(([name, shown]) => [element("dt", name), element("dd", shown)]));
}

/** Text is shown as it is, so that a prompt or a board reads well. */
function asText(value) {
  if (typeof value === "string" && value) return value;
  const oneLine = JSON.stringify(value);
  return oneLine.length <= LONGEST_ONE_LINE ? oneLine : formatJson(value);
}

submitOnShiftEnter(byId("editor"));
keepLargeNumbers(byId("columns"));
onSubmit("editor", takeStep);
byId("as-json").addEventListener("change", showEditor);
byId("columns").addEventListener("input", () => (hasTyped = true));
wireEpisodes({
  load,
  settings: () => ({ seed: byId("seed").value, arguments: byId("arguments").value }),
  restore: (settings) => Object.entries(settings).forEach(([id, value]) => (byId(id).value = value)),
  resetArguments,
  showStart,
  afterReply: showState,
  hasDraft: () => hasTyped,
});
