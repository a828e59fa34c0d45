// Places the boxes of a flame graph, root at the top, and finds boxes in it.

/** @import { Sym } from "./analysis/data.js" */
/** @import { FlameNode } from "./analysis/flame-tree.js" */

/** @typedef {{node: FlameNode, parent: Box | null, depth: number, x: number, width: number}} Box */

const MIN_BOX_WIDTH = 1;
/** A box with this share of the width continues the start-up frames above it. */
const TRUNK_SHARE = 0.95;
/** The user's own code begins at a box with at least this share. */
const OWN_SHARE = 0.05;

export class FlameLayout {
  /** @type {Box[][]} Indexed by depth, then left to right. */
  levels = [];

  /**
   * @param {FlameNode[]} zoom From the root to the zoomed box.
   * @param {number} width
   */
  constructor(zoom, width) {
    this.width = width;
    this.zoomDepth = zoom.length - 1;
    zoom.forEach((node, depth) => {
      this.levels.push([{ node, parent: this.levels[depth - 1]?.[0] ?? null, depth, x: 0, width }]);
    });
    const pixelsPerWeight = width / zoom[this.zoomDepth].total;
    for (let level = this.levels[this.zoomDepth]; level.length > 0; ) {
      /** @type {Box[]} */
      const next = [];
      for (const parent of level) {
        let { x } = parent;
        for (const node of parent.node.children) {
          const width = node.total * pixelsPerWeight;
          if (width < MIN_BOX_WIDTH) break;
          next.push({ node, parent, depth: parent.depth + 1, x, width });
          x += width;
        }
      }
      if (next.length > 0) this.levels.push(next);
      level = next;
    }
  }

  /**
   * Returns the depth of the first level below the start-up frames: those that all stacks share,
   * and those of libraries above the user's own code.
   * @param {Sym[]} symbols
   */
  openingDepth(symbols) {
    const { levels, width } = this;
    const isTrunk = (/** @type {Box[]} */ [widest]) => widest.width >= TRUNK_SHARE * width;
    const fork = levels.findIndex((level) => !isTrunk(level));
    if (levels[fork]?.some((it) => symbols[it.node.symbol].kind === "process")) return 0;
    /** @param {Box} box */
    const isOwn = (box) => box.width >= OWN_SHARE * width && symbols[box.node.symbol].isOwn;
    const trunkEnd = (fork < 0 ? levels.length : fork) - 1;
    const firstOwn = levels.findIndex((level) => level.some(isOwn));
    // Keep the last own function of the trunk in view, since it explains the libraries below it.
    const lastOwn = levels.findLastIndex((level, depth) => depth <= trunkEnd && isOwn(level[0]));
    return lastOwn >= 0 ? lastOwn : firstOwn >= 0 ? firstOwn : trunkEnd;
  }

  /**
   * Returns the boxes of the wanted symbols, widest first and then shallowest first.
   * @param {(symbol: number) => boolean} isWanted
   */
  boxesOf(isWanted) {
    const boxes = this.levels.flatMap((level) => level.filter((it) => isWanted(it.node.symbol)));
    return boxes.sort((a, b) => b.width - a.width);
  }

  /**
   * @param {Box} box
   * @param {string} key
   */
  neighbor(box, key) {
    if (key === "ArrowUp") return box.parent;
    if (key === "ArrowDown") return this.levels[box.depth + 1]?.find((it) => it.parent === box);
    const level = this.levels[box.depth];
    return level[level.indexOf(box) + (key === "ArrowLeft" ? -1 : 1)];
  }
}

/** @param {Box} innermost */
export function pathTo(innermost) {
  const path = [];
  for (let box = innermost; box.parent; box = box.parent) path.push(box.node.frameKey);
  return path.reverse();
}
