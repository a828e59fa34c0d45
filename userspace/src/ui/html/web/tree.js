// A call tree in flat arrays, with parents before their children. Mirrors analysis/tree.rs.

import { frameKeyOf, isInlinedCall, symbolOf } from "./data.js";

export const ROOT = 0;

/** Lookup scans this many of a node's newest children, then falls back to a map. */
const SCANNED_CHILDREN = 8;

export class Tree {
  size = 1;
  parent = new Int32Array(1024);
  frameKey = new Int32Array(1024);
  // ROOT is never a child or sibling, so it terminates these lists.
  firstChild = new Int32Array(1024);
  nextSibling = new Int32Array(1024);
  /** @type {Map<number, number>} The other children, keyed by `parent * 2 ** 26 + frameKey`. */
  #olderChildren = new Map();

  /** @param {number} symbol The root's symbol. */
  constructor(symbol) {
    this.frameKey[ROOT] = frameKeyOf(symbol);
  }

  /** @param {number} node */
  symbol(node) {
    return symbolOf(this.frameKey[node]);
  }

  /** @param {number} node */
  isInlined(node) {
    return isInlinedCall(this.frameKey[node]);
  }

  /**
   * Returns the child of `parent` for `frameKey`, adding it if needed.
   * @param {number} parent
   * @param {number} frameKey
   */
  child(parent, frameKey) {
    let scanned = 0;
    for (let node = this.firstChild[parent]; node !== ROOT; node = this.nextSibling[node]) {
      if (this.frameKey[node] === frameKey) return node;
      if (++scanned < SCANNED_CHILDREN) continue;
      const older = this.#olderChildren.get(parent * 2 ** 26 + frameKey);
      if (older !== undefined) return older;
      this.#olderChildren.set(parent * 2 ** 26 + this.frameKey[node], node);
      break;
    }
    if (this.size === this.frameKey.length) this.#grow();
    const node = this.size++;
    this.parent[node] = parent;
    this.frameKey[node] = frameKey;
    this.nextSibling[node] = this.firstChild[parent];
    this.firstChild[parent] = node;
    return node;
  }

  #grow() {
    for (const name of /** @type {const} */ (["parent", "frameKey", "firstChild", "nextSibling"])) {
      const larger = new Int32Array(2 * this.size);
      larger.set(this[name]);
      this[name] = larger;
    }
  }

  /** @param {number} parent */
  children(parent) {
    const all = [];
    for (let node = this.firstChild[parent]; node !== ROOT; node = this.nextSibling[node]) {
      all.push(node);
    }
    return all;
  }

  /**
   * Returns, per node, whether an ancestor has the same symbol.
   * @param {number} symbolCount
   */
  findRecursion(symbolCount) {
    const isRecursive = new Uint8Array(this.size);
    const onPath = new Int32Array(symbolCount);
    let node = ROOT;
    do {
      isRecursive[node] = onPath[this.symbol(node)]++ > 0 ? 1 : 0;
      let next = this.firstChild[node];
      // Ascend until a node has a next sibling.
      for (; next === ROOT && node !== ROOT; node = this.parent[node]) {
        onPath[this.symbol(node)]--;
        next = this.nextSibling[node];
      }
      node = next;
    } while (node !== ROOT);
    return isRecursive;
  }
}

/**
 * Returns each node's total weight: its self weight plus that of all its descendants.
 * @param {Int32Array} parent
 * @param {Float64Array} selfWeight
 */
export function totalWeights(parent, selfWeight) {
  const total = selfWeight.slice();
  for (let node = selfWeight.length - 1; node > ROOT; node--) total[parent[node]] += total[node];
  return total;
}
