// Matches symbols against the text of a search.

/** @import { Sym } from "./data.js" */

/**
 * Returns, per symbol, whether its name, binary or source file has any of the words that `|`
 * separates; or null if there are no words. A word needs a `/` to match a source's directory.
 * @param {Sym[]} symbols
 * @param {string} search
 */
export function findMatches(symbols, search) {
  // Symbols are full of regex metacharacters, so only `|` is special.
  const words = search.split("|").map((word) => word.trim().toLowerCase());
  const wanted = words.filter((word) => word !== "");
  if (wanted.length === 0) return null;
  return symbols.map(({ name, short, file, source = "" }) => {
    const path = source.toLowerCase();
    const text =
      `${name}\n${short}\n${file}\n${path.slice(path.lastIndexOf("/") + 1)}`.toLowerCase();
    return wanted.some(
      (word) => text.includes(word) || (word.includes("/") && path.includes(word)),
    );
  });
}
