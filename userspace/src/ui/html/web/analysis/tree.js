// A tree of calls in flat arrays. Mirrors analysis/tree.rs.

import { symbolOf } from "./data.js";

export const ROOT = 0;

/** Lookup scans this many of a node's newest children, then falls back to a map. */
const SCANNED_CHILDREN = 8;

/** Merges stacks into nodes, with parents before their children. */
export class TreeBuilder {
  size = 1;
  parent = new Int32Array(1024);
  frameKey = new Int32Array(1024);
  // ROOT is never a child or sibling, so it terminates these lists.
  firstChild = new Int32Array(1024);
  nextSibling = new Int32Array(1024);
  /** @type {Map<number, number>} The other children, keyed by `parent * 2 ** 26 + frameKey`. */
  #olderChildren = new Map();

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
}

/** A finished tree. Its nodes are in preorder, so a subtree is the range `node`..`end[node]`. */
export class Tree {
  /**
   * @param {TreeBuilder} builder
   * @param {Int32Array} nodes Any of the builder's nodes, which are renumbered in place.
   * @param {number} symbolCount
   */
  constructor(builder, nodes, symbolCount) {
    const { size } = builder;
    const [parent, frameKey, end] = [1, 2, 3].map(() => new Int32Array(size));
    const sizes = new Int32Array(size).fill(1);
    for (let old = size - 1; old > ROOT; old--) sizes[builder.parent[old]] += sizes[old];
    const renumbered = new Int32Array(size);
    // `end` grows with each child that is placed.
    end[ROOT] = 1;
    for (let old = 1; old < size; old++) {
      const above = renumbered[builder.parent[old]];
      const node = end[above];
      end[above] += sizes[old];
      renumbered[old] = node;
      parent[node] = above;
      frameKey[node] = builder.frameKey[old];
      end[node] = node + 1;
    }
    for (let index = 0; index < nodes.length; index++) nodes[index] = renumbered[nodes[index]];
    this.size = size;
    this.parent = parent;
    this.frameKey = frameKey;
    this.end = end;

    /** Per node, whether an ancestor has the same symbol. */
    this.isRecursive = new Uint8Array(size);
    const outermostEnd = new Int32Array(symbolCount);
    for (let node = 0; node < size; node++) {
      if (node < outermostEnd[this.symbol(node)]) this.isRecursive[node] = 1;
      else outermostEnd[this.symbol(node)] = end[node];
    }
    /** Per node, whether any node of its subtree is recursive. */
    this.hasRecursion = this.isRecursive.slice();
    for (let node = size - 1; node > ROOT; node--) {
      this.hasRecursion[parent[node]] |= this.hasRecursion[node];
    }
  }

  /** @param {number} node */
  symbol(node) {
    return symbolOf(this.frameKey[node]);
  }

  /** @param {number} parent */
  children(parent) {
    const all = [];
    for (let node = parent + 1; node < this.end[parent]; node = this.end[node]) all.push(node);
    return all;
  }

  /** @param {number} symbol */
  nodesOf(symbol) {
    const { frameKey } = this;
    const all = [];
    for (let node = 0; node < frameKey.length; node++)
      if (symbolOf(frameKey[node]) === symbol) all.push(node);
    return all;
  }
}
