// Build a form from an action's JSON Schema, and read an action from it. The server does the validating.

import { element } from "./dom.js";
import { isObject, parseJson, parseTypedJson } from "./json.js";
import { indentOnTab } from "./keys.js";

const LONGEST_LINE = 200;
const CODE_NAMES = /^(code|script|source|program|sql|patch|(source|python)_code|(python|shell)_script|sql_query)$/i;
const BOUNDS = {
  minimum: "at least #",
  exclusiveMinimum: "above #",
  maximum: "at most #",
  exclusiveMaximum: "below #",
  multipleOf: "a multiple of #",
  minLength: "length at least #",
  maxLength: "length at most #",
  minItems: "length at least #",
  maxItems: "length at most #",
  pattern: "matching #",
  format: "#",
};

/**
 * Gives `{name, node, control, read(), isAtDefault(), showError(message)}` for each property. One left out reads as
 * undefined. An `earlier` field whose schema is the same is used again, with whatever was typed in it.
 */
export function actionFields(root, earlier) {
  const { properties = {}, required = [] } = simplified(root, root);
  return Object.entries(properties).map(([name, given]) => {
    const schema = { ...simplified(given, root), isRequired: required.includes(name) };
    const fresh = field(name, schema, root);
    const key = JSON.stringify([schema, fresh.node.textContent]); // The text has the name, and nested models' shapes.
    return earlier.find((old) => old.key === key) ?? { key, ...fresh };
  });
}

/** Follows a `$ref`, and turns "this or null" into this with `isNullable`. */
function simplified(schema, root) {
  if (!isObject(schema)) return {};
  const { $ref, allOf, ...own } = schema;
  // A model's own title is its class's name, which says less than the field's name does.
  if ($ref) return { ...simplified(target($ref, root), root), title: undefined, ...own };
  if (allOf?.length === 1) return { ...simplified(allOf[0], root), ...own };
  const { anyOf, oneOf, type, ...rest } = own;
  const members = anyOf ?? oneOf ?? (Array.isArray(type) ? type.map((each) => ({ type: each })) : null);
  if (!members) return own;
  const others = members.filter((member) => member.type !== "null");
  const isNullable = others.length < members.length;
  return { ...(others.length === 1 ? simplified(others[0], root) : { anyOf: others }), ...rest, isNullable };
}

const target = (reference, root) => reference.split("/").slice(1).reduce((schema, key) => schema?.[key], root);

function field(name, schema, root) {
  const id = `field:${encodeURIComponent(name)}`;
  const { control, kind, read } = controlFor(name, schema, root);
  const bounds = Object.keys(BOUNDS).filter((key) => key in schema);
  const facts = [kind, ...bounds.map((key) => BOUNDS[key].replace("#", () => JSON.stringify(schema[key])))];
  // Pydantic makes a title from each name. Only one that somebody wrote is worth showing.
  const title = schema.title?.toLowerCase() !== name.replaceAll("_", " ").trim().toLowerCase() && schema.title;
  const label = element("label", name, " ", element("span", schema.isRequired ? "required" : "optional"));
  const lines = [title, schema.description, facts.filter(Boolean).join(", ")];
  const help = element("div.note", ...lines.map((line) => line && element("p", line)));
  const error = element("p.note.bad.error");
  [control.id, label.htmlFor, help.id, error.id] = [id, id, `${id}:help`, `${id}:error`];
  control.setAttribute("aria-describedby", `${help.id} ${error.id}`);
  const showError = (message) => {
    error.textContent = message;
    control.ariaInvalid = Boolean(message);
  };
  control.addEventListener("input", () => showError(""));
  const initial = JSON.stringify(read());
  const isAtDefault = () => !schema.isRequired && JSON.stringify(read()) === initial;
  // Leaving a field out means its default, so a default that the user has cleared must be sent as null.
  const empty = () => (schema.isNullable && !isAtDefault() ? null : undefined);
  const node = element("div.field", label, control, help, error);
  return { name, node, control, showError, isAtDefault, read: () => (read() === undefined ? empty() : read()) };
}

function controlFor(name, schema, root) {
  const isDefinite = !schema.isNullable && (schema.isRequired || "default" in schema);
  const choices = schema.enum ?? ("const" in schema ? [schema.const] : null);
  if (choices) return choice(schema, choices, isDefinite);
  if (schema.type === "boolean") return isDefinite ? checkbox(schema) : choice(schema, [true, false], false);
  if (schema.type === "integer" || schema.type === "number") return numberBox(schema);
  if (schema.type === "string") return textBox(name, schema, isDefinite);
  return jsonBox(schema, root);
}

function choice(schema, values, isDefinite) {
  const choices = isDefinite ? values : [undefined, ...values];
  const text = (value) => (value === undefined ? "(none)" : typeof value === "string" ? value : JSON.stringify(value));
  const control = element("select", ...choices.map((value) => new Option(text(value))));
  control.selectedIndex = Math.max(0, choices.map(text).indexOf(text(schema.default ?? undefined)));
  return { control, kind: "", read: () => choices[control.selectedIndex] };
}

function checkbox(schema) {
  const control = Object.assign(element("input"), { type: "checkbox", checked: schema.default === true });
  return { control, kind: "", read: () => control.checked };
}

function numberBox(schema) {
  const isWhole = schema.type === "integer";
  const control = Object.assign(element("input"), { type: "number", step: isWhole ? 1 : "any" });
  if ("minimum" in schema) control.min = JSON.stringify(schema.minimum);
  if ("maximum" in schema) control.max = JSON.stringify(schema.maximum);
  control.value = JSON.stringify(schema.default ?? undefined) ?? "";
  return { control, kind: isWhole ? "whole number" : "number", read: () => readNumber(control) };
}

/** Gives the number in a box, or undefined if it is empty. */
export function readNumber({ value, validity }) {
  if (validity.badInput) throw new Error("This is not a number.");
  if (value === "") return undefined;
  return /^-?[1-9]\d*$/.test(value) ? parseJson(value) : Number(value);
}

function textBox(name, schema, isDefinite) {
  const isCode = CODE_NAMES.test(name) || "contentMediaType" in schema;
  const isOneLine = (schema.maxLength <= LONGEST_LINE || "format" in schema) && !schema.default?.includes?.("\n");
  const control = isOneLine ? element("input") : element(isCode ? "textarea.code.tall" : "textarea");
  Object.assign(control, { value: schema.default ?? "", spellcheck: false, autocomplete: "off" });
  const indents = isCode && !isOneLine;
  if (indents) indentOnTab(control);
  const kind = indents ? "Tab indents. Esc then Tab leaves the box" : "text";
  return { control, kind, read: () => (control.value || isDefinite ? control.value : undefined) };
}

function jsonBox(schema, root) {
  const control = Object.assign(element("textarea.code"), { spellcheck: false });
  control.value = JSON.stringify(schema.default ?? undefined) ?? "";
  const shapes = (schema.anyOf ?? [schema]).map((member) => JSON.stringify(sample(member, root, 4)));
  return { control, kind: `JSON, such as ${shapes.join(" or ")}`, read: () => readJson(control) };
}

/** Gives the value in a box, or undefined if it is empty. */
export function readJson({ value }) {
  try {
    return value.trim() ? parseTypedJson(value) : undefined;
  } catch (error) {
    throw new Error(`This is not JSON, in which text needs double quotes. ${error.message}`);
  }
}

/** Makes a value that shows the shape of a schema. `depth` ends a schema that contains itself. */
function sample(given, root, depth) {
  const schema = simplified(given, root);
  const known = schema.examples?.[0] ?? schema.const ?? schema.enum?.[0];
  const inner = (part) => sample(part, root, depth - 1);
  if (known !== undefined || depth === 0) return known ?? null;
  if (schema.anyOf) return inner(schema.anyOf[0]);
  if (schema.type === "array") return (schema.prefixItems ?? (schema.items ? [schema.items] : [])).map(inner);
  if (schema.type === "object") {
    return Object.fromEntries(Object.entries(schema.properties ?? {}).map(([name, part]) => [name, inner(part)]));
  }
  return { integer: 0, number: 0.5, boolean: true }[schema.type] ?? "text";
}
