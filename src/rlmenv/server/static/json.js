// Read JSON without rounding it.

/** A whole number beyond 2^53, such as a 64-bit seed, keeps its digits when it is written out again. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? JSON.rawJSON(context.source) : value,
  );

export const isObject = (value) => Object.prototype.isPrototypeOf(value) && !Array.isArray(value);
