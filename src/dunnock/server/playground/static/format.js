// Numbers and tokens as people read them.

// The same bands as those of `dunnock run --explain`.
export const BANDS = [
  { least: 0.8, label: "≥ 80%" },
  { least: 0.4, label: "≥ 40%" },
  { least: 0.1, label: "≥ 10%" },
  { least: 0.01, label: "≥ 1%" },
  { least: 0, label: "less" },
];

export const bandOf = (probability) => BANDS.findIndex(({ least }) => probability >= least);

/** The model's own, before any sampler. */
export const probabilityOf = (contender) => Math.exp(contender.logprob);

export function percent(share) {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

export const whole = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

const SIGNS = { " ": "␣", "\n": "↵", "\t": "⇥" };

/** With a sign or a code for each character that has no shape of its own. */
export function visible(text) {
  const code = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/[\p{C}\p{Z}]/gu, (character) => SIGNS[character] ?? code(character));
}

/** A token that is not whole characters is spelled by its bytes. */
export function spelling({ text, bytes }) {
  if (!text.includes("\ufffd")) return visible(text) || "∅";
  const hex = (byte) => `\\x${byte.toString(16).padStart(2, "0")}`;
  return bytes.map((byte) => (byte < 128 ? visible(String.fromCharCode(byte)) : hex(byte))).join("");
}
