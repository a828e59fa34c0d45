// The flame graph view of the selected samples, top-down or inverted.

import { bottomUp, topDown } from "./branches.js";
import { nameCell, numberCell } from "./cells.js";
import { colorOf } from "./colors.js";
import { el } from "./dom.js";
import { Flame } from "./flame.js";
import { costsOf } from "./functions.js";
import { memo } from "./memo.js";
import { percent, quantity } from "./numbers.js";
import { state } from "./state.js";

/** @import { Branch } from "./branches.js" */
/** @import { Scene } from "./scene.js" */
/** @import { Selection } from "./selection.js" */

const rootOf = memo((/** @type {Selection} */ selection, /** @type {boolean} */ isInverted) =>
  isInverted ? bottomUp(selection) : topDown(selection),
);

export class FlameView {
  #flame = new Flame();
  element = this.#flame.element;

  /** @param {Scene} scene */
  show({ selection, symbol, matches }) {
    const { symbols } = selection.profile;
    this.#flame.show({
      root: rootOf(selection, state.inverted),
      symbols,
      symbol,
      matches,
      color: ({ call }) => colorOf(symbols[call >> 1], (call & 1) === 1),
      suffix: ({ total }) => percent(total, selection.weight),
      describe: (branch) => describeBox(selection, branch),
    });
  }
}

/**
 * @param {Selection} selection
 * @param {Branch} branch
 */
function describeBox(selection, { call, total }) {
  const symbol = selection.profile.symbols[call >> 1];
  const cost = costsOf(selection)[call >> 1];
  /**
   * @param {string} label
   * @param {number} weight
   */
  const line = (label, weight) => [
    el("span", "dim", label),
    numberCell(weight, percent(weight, selection.weight)),
    el("span", "right dim", quantity(weight, selection.measure.unit)),
  ];
  return [
    nameCell(symbol, (call & 1) === 1),
    el(
      "div",
      "facts",
      ...line("This box", total),
      ...line("Function's total", cost.total),
      ...line("Function's self", cost.self),
    ),
  ];
}
