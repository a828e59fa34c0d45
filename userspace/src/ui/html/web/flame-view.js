// The flame graph view of the selected samples, top-down or inverted. Each direction has its own
// zoom, and shows only the stacks inside the other's.

import { isLibraryCode } from "./analysis/call-tree.js";
import { isInlinedCall, symbolOf } from "./analysis/data.js";
import { bottomUp, followPath, topDown } from "./analysis/flame-tree.js";
import { costsOf } from "./analysis/functions.js";
import { memo } from "./analysis/memo.js";
import { nameCell, numberCell } from "./cells.js";
import { colorOf } from "./colors.js";
import { el } from "./dom.js";
import { Flame } from "./flame.js";
import { percent, weightWithUnit } from "./numbers.js";
import { state } from "./state.js";

/** @import { CallTree } from "./analysis/call-tree.js" */
/** @import { FlameNode } from "./analysis/flame-tree.js" */
/** @import { Selection } from "./analysis/selection.js" */
/** @import { ViewState } from "./view-state.js" */

/**
 * Follows a path that may have been taken while other frames were hidden.
 * @param {CallTree} callTree
 * @param {FlameNode} root
 * @param {number[]} frameKeys
 */
function follow(callTree, root, frameKeys) {
  const { symbols } = callTree.profile;
  const visible = frameKeys.filter((it) => callTree.isVisibleKey(it));
  return followPath(
    root,
    visible,
    (it) => isInlinedCall(it) || isLibraryCode(symbols[symbolOf(it)]),
  );
}

const flameRootOf = memo(
  /**
   * @param {Selection} selection
   * @param {boolean} isInverted
   * @param {number[]} otherZoom
   */
  (selection, isInverted, otherZoom) => {
    const [build, buildOther] = isInverted ? [bottomUp, topDown] : [topDown, bottomUp];
    const path =
      otherZoom.length > 0 ? follow(selection.callTree, buildOther(selection), otherZoom) : [];
    const outer = path.slice(1).at(-1);
    return { root: build(outer ? selection.only(outer.leaves()) : selection), outer };
  },
);

const zoomPathOf = memo(follow);

/**
 * Returns the path from the root to the zoomed box, and the zoomed box of the other direction.
 * @param {Selection} selection
 */
export function zoomOf(selection) {
  const { inverted, zoom, invertedZoom } = state;
  const [own, other] = inverted ? [invertedZoom, zoom] : [zoom, invertedZoom];
  const { root, outer } = flameRootOf(selection, inverted, other);
  return { path: zoomPathOf(selection.callTree, root, own), outer };
}

export class FlameView {
  list = new Flame();
  element = this.list.element;

  /** @param {ViewState} viewState */
  show({ selection, overall, symbol, matches }) {
    const { symbols } = selection.profile;
    const { path, outer } = zoomOf(selection);
    const rootLabel =
      outer &&
      `[stacks ${state.inverted ? "through" : "ending in"} ${symbols[outer.symbol].short}]`;
    this.list.show({
      zoom: path,
      picked: follow(selection.callTree, path[0], state.box).at(-1),
      isInverted: state.inverted,
      subject: [overall, outer?.frameKey],
      symbols,
      symbol,
      matches,
      label: (node) => (node === path[0] && rootLabel) || symbols[node.symbol].short,
      color: (node) => colorOf(symbols[node.symbol], isInlinedCall(node.frameKey)),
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
