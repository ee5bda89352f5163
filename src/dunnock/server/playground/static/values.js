// From what is typed in a field to an option's value. The server judges whether it is in range.

const INTEGER = /^[+-]?\d+$/;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

function json(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

function number(text) {
  // A phone's keypad may have only a decimal comma. Before three digits it might mean thousands.
  const plain = text.replace(/^([+-]?\d+),(\d{1,2})$/, "$1.$2");
  return NUMBER.test(plain) && Number.isFinite(Number(plain)) ? Number(plain) : undefined;
}

/** JSON, with or without the outer brackets. One plain item needs no quotes. */
function list(text, isOfText) {
  const whole = json(text);
  if (Array.isArray(whole)) return whole;
  if (isOfText && !/["\\,]/.test(text)) return [text];
  return json(`[${text}]`) ?? (/["\\,]/.test(text) ? undefined : [text]);
}

const READERS = {
  integer: (text) => (INTEGER.test(text) ? BigInt(text) : undefined),
  number,
  flag: (text) => text === "on",
  texts: (text) => list(text, true),
  list: (text) => list(text, false),
  table: (text) => json(text.startsWith("{") ? text : `{${text}}`),
};

/** Undefined if the text is not of the field's kind. Spaces count only in kinds that are text. */
export function read(kind, text) {
  return kind in READERS ? READERS[kind](text.trim()) : text;
}
