// Read JSON without rounding it, and lay it out for reading.

/** A whole number beyond 2^53, such as a 64-bit seed, keeps its digits when it is written out again. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? JSON.rawJSON(context.source) : value,
  );

/** Every number keeps its spelling when it is written out again, since Python tells 2.0 from 2. */
export const parseTypedJson = (text) =>
  JSON.parse(text, (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value));

export const isObject = (value) => Object.prototype.isPrototypeOf(value) && !Array.isArray(value);

const isPlain = (value) => !Array.isArray(value) && !isObject(value);

/** Indents JSON, but keeps an array of plain values on one line, so that a board has one line for each row. */
export function formatJson(value, indent = "") {
  if (isPlain(value) || Object.keys(value).length === 0) return JSON.stringify(value);
  const isArray = Array.isArray(value);
  if (isArray && value.every(isPlain)) return `[${value.map((item) => JSON.stringify(item)).join(", ")}]`;
  const inner = `${indent}  `;
  const line = ([key, item]) => inner + (isArray ? "" : `${JSON.stringify(key)}: `) + formatJson(item, inner);
  const [open, close] = isArray ? "[]" : "{}";
  return `${open}\n${Object.entries(value).map(line).join(",\n")}\n${indent}${close}`;
}
