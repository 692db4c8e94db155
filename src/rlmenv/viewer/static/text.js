// Attributes, figures and marked text.

function setAttributes(target, attributes) {
  for (const [name, value] of Object.entries(attributes)) if (value !== null) target.setAttribute(name, value);
}

const pairs = (entries) => entries.map(([name, value]) => element("div", element("dt", name), element("dd", value)));

const whole = new Intl.NumberFormat("en").format;
const rounded = (value) => String(Number(value.toPrecision(4)));
const tokensOf = (usage) => usage.input_tokens + usage.output_tokens;

function duration(seconds) {
  if (seconds < 0.9995) return `${(seconds * 1000).toFixed(seconds && seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Where `pattern`, which may be null, matches in `text`. */
function matchesIn(text, pattern) {
  const found = pattern ? text.matchAll(new RegExp(pattern, "gi")) : [];
  return Array.from(found, (match) => ({ start: match.index, end: match.index + match[0].length }));
}

/** `text`, or the part between `from` and `to`, as nodes with `matches` marked. */
function marked(text, matches, from = 0, to = text.length) {
  const parts = [];
  for (const { start, end } of matches) {
    parts.push(text.slice(from, start), element("mark", text.slice(start, end)));
    from = end;
  }
  return [...parts, text.slice(from, to)];
}
