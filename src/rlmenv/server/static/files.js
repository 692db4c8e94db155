// Read dropped files as their author saw them: no byte-order mark, and "\n" line ends.

const MAX_BYTES = 50_000_000;
const HEAD_BYTES = 8192;
const MARKS = [
  ["utf-32le", [0xff, 0xfe, 0, 0]],
  ["utf-32be", [0, 0, 0xfe, 0xff]],
  ["utf-8", [0xef, 0xbb, 0xbf]],
  ["utf-16le", [0xff, 0xfe]],
  ["utf-16be", [0xfe, 0xff]],
];
const PDF = [0x25, 0x50, 0x44, 0x46, 0x2d];
const CONTROLS = /[\0-\x08\x0e-\x1a\x1c-\x1f]/g;

/** Resolves to `[{name, text, guess}]`. Throws, naming the file, if any one of them is unusable. */
export async function readFiles(files) {
  if (files.reduce((total, file) => total + file.size, 0) > MAX_BYTES) {
    throw new Error(`The playground takes ${MAX_BYTES / 1e6} MB at most. For more, use rlmenv ask or REPLEnv.`);
  }
  const names = new Set();
  const read = [];
  for (const file of files) {
    if (names.has(file.name)) throw new Error(`Two files are called ${file.name}. Rename one.`);
    names.add(file.name);
    read.push(await readFile(file));
  }
  if (read.every(({ text }) => !text.trim())) throw new Error(`There is no text in ${[...names].join(", ")}.`);
  return read;
}

async function readFile(file) {
  const buffer = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it is a folder, drop the files in it.`);
  });
  const bytes = new Uint8Array(buffer);
  const { text, guess } = decode(bytes);
  const head = text.slice(0, HEAD_BYTES);
  const controls = head.match(CONTROLS)?.length ?? 0;
  if (startsWith(bytes, PDF) || controls > Math.max(2, head.length / 20)) {
    throw new Error(`${file.name} is not plain text. Convert it first; rlmenv ask reads PDF and gzip as they are.`);
  }
  return { name: file.name, text: tidy(text), guess };
}

/** A file is decoded in the page, before it is sent, so `inputs/decoding.py` cannot do this. */
function decode(bytes) {
  const known = MARKS.find(([, mark]) => startsWith(bytes, mark))?.[0] ?? unmarkedUtf16(bytes.subarray(0, HEAD_BYTES));
  if (known?.startsWith("utf-32")) return { text: decodeUtf32(bytes, known === "utf-32le") };
  const text = new TextDecoder(known ?? "utf-8").decode(bytes);
  if (known || !text.includes("\ufffd")) return { text };
  // A few bad bytes among good characters are damage. With no good ones, the encoding is an older one.
  if (/[^\0-\x7f\ufffd]/.test(text)) return { text, guess: "has bytes that are not UTF-8, shown as \ufffd" };
  return { text: new TextDecoder("windows-1252").decode(bytes), guess: "is not UTF-8, so was read as Windows-1252" };
}

/** Latin text in UTF-16 has a zero in every second byte. */
function unmarkedUtf16(head) {
  const zeros = [0, 0];
  head.forEach((byte, index) => (zeros[index % 2] += byte === 0));
  const isLopsided = (many, few) => many > head.length / 8 && few < many / 8;
  if (isLopsided(zeros[1], zeros[0])) return "utf-16le";
  return isLopsided(zeros[0], zeros[1]) ? "utf-16be" : null;
}

function decodeUtf32(bytes, littleEndian) {
  const view = new DataView(bytes.buffer);
  const character = (point) => String.fromCodePoint(point > 0x10ffff ? 0xfffd : point);
  return Array.from({ length: bytes.length >> 2 }, (_, at) => character(view.getUint32(4 * at, littleEndian))).join("");
}

const startsWith = (bytes, prefix) => prefix.every((byte, index) => bytes[index] === byte);

const tidy = (text) =>
  text
    .replace(/^\ufeff+/, "")
    .replace(/\x1a$/, "")
    .replace(/\r\n?/g, "\n")
    .replace(/.[\u0300-\u033f]+/g, (letter) => letter.normalize("NFC"));
