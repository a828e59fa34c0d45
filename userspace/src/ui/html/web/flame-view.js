// The flame graph view of the selected samples, top-down or inverted.

import { nameCell, numberCell } from "./cells.js";
import { colorOf } from "./colors.js";
import { isInlinedCall, symbolOf } from "./data.js";
import { el } from "./dom.js";
import { Flame } from "./flame.js";
import { bottomUp, topDown } from "./flame-tree.js";
import { costsOf } from "./functions.js";
import { memo } from "./memo.js";
import { percent, weightWithUnit } from "./numbers.js";
import { state } from "./state.js";

/** @import { FlameNode } from "./flame-tree.js" */
/** @import { ViewState } from "./view-state.js" */
/** @import { Selection } from "./selection.js" */

const rootOf = memo((/** @type {Selection} */ selection, /** @type {boolean} */ isInverted) =>
  isInverted ? bottomUp(selection) : topDown(selection),
);

export class FlameView {
  #flame = new Flame();
  element = this.#flame.element;

  /** @param {ViewState} viewState */
  show({ selection, symbol, matches }) {
    const { symbols } = selection.profile;
    this.#flame.show({
      root: rootOf(selection, state.inverted),
      symbols,
      symbol,
      matches,
      color: ({ frameKey }) => colorOf(symbols[symbolOf(frameKey)], isInlinedCall(frameKey)),
      suffix: ({ total }) => percent(total, selection.weight),
      tooltipContent: (node) => describeBox(selection, node),
    });
  }
}

/**
 * @param {Selection} selection
 * @param {FlameNode} node
 */
function describeBox(selection, { frameKey, total }) {
  const symbol = selection.profile.symbols[symbolOf(frameKey)];
  const cost = costsOf(selection)[symbolOf(frameKey)];
  /**
   * @param {string} label
   * @param {number} weight
   */
  const line = (label, weight) => [
    el("span", "dim", label),
    numberCell(weight, percent(weight, selection.weight)),
    el("span", "right dim", weightWithUnit(weight, selection.measure.unit)),
  ];
  return [
    nameCell(symbol, isInlinedCall(frameKey)),
    el(
      "div",
      "facts",
      ...line("This box", total),
      ...line("Function's total", cost.total),
      ...line("Function's self", cost.self),
    ),
  ];
}
