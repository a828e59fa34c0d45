// Merges all subtrees of a function into one tree, like `CallTree::descendants`. Recursion is
// folded: a call to a function already on the path is merged into that ancestor.
//
// Only recursion moves weight between branches. Subtrees without any are merged on demand, since a
// function near the root can have millions of descendants.

import { frameKeyOf, symbolOf } from "./data.js";
import { getOrInsert } from "./memo.js";

/** @import { Stacks } from "./selection.js" */

export class Branch {
  self = 0;
  total = 0;
  /** @type {Map<number, Branch>} Keyed by frame key. */
  #children = new Map();
  /** @type {number[]} Its call tree nodes whose callees without recursion are not yet children. */
  deferred = [];

  /**
   * @param {Stacks} stacks
   * @param {Branch | null} parent
   * @param {number} frameKey
   */
  constructor(stacks, parent, frameKey) {
    this.stacks = stacks;
    this.parent = parent;
    this.frameKey = frameKey;
    this.symbol = symbolOf(frameKey);
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    /** @type {number} A hash of the path, which identifies the branch in any selection. */
    this.id = ((parent?.id ?? 0) * 1_000_003 + frameKey + 1) % 4_294_967_291;
  }

  get isLeaf() {
    return this.total === this.self;
  }

  /** @param {number} frameKey */
  child(frameKey) {
    return getOrInsert(this.#children, frameKey, () => new Branch(this.stacks, this, frameKey));
  }

  /** Returns the children, heaviest first. */
  children() {
    const { stacks } = this;
    const { frameKey, end, hasRecursion } = stacks.callTree.tree;
    for (const node of this.deferred.splice(0)) {
      for (let callee = node + 1; callee < end[node]; callee = end[callee]) {
        const total = hasRecursion[callee] ? 0 : stacks.total(callee);
        if (total === 0) continue;
        const child = this.child(frameKey[callee]);
        child.self += stacks.self(callee);
        child.total += total;
        child.deferred.push(callee);
      }
    }
    return [...this.#children.values()].sort(
      (a, b) => b.total - a.total || a.frameKey - b.frameKey,
    );
  }
}

/**
 * @param {Stacks} stacks
 * @param {number} symbol
 */
export function descendantsOf(stacks, symbol) {
  const { callTree } = stacks;
  const { tree } = callTree;
  const root = new Branch(stacks, null, frameKeyOf(symbol));
  /** The branches that are merged now, parents first. */
  const merged = new Set([root]);
  const nodes = callTree.nodesOf(symbol).filter((node) => !tree.isRecursive[node]);
  const branches = nodes.map(() => root);
  for (let branch = branches.pop(); branch; branch = branches.pop()) {
    const node = /** @type {number} */ (nodes.pop());
    branch.self += stacks.self(node);
    branch.total += stacks.total(node);
    branch.deferred.push(node);
    if (!tree.hasRecursion[node]) continue;
    for (let callee = node + 1; callee < tree.end[node]; callee = tree.end[callee]) {
      if (!tree.hasRecursion[callee] || stacks.total(callee) === 0) continue;
      // Its weight comes back only if it stays below this branch.
      branch.total -= stacks.total(callee);
      // Two `[unknown]` frames may be different functions, so do not fold them.
      const folds = tree.isRecursive[callee] && callTree.symbolAt(callee).kind !== "placeholder";
      let ancestor = folds ? branch : null;
      while (ancestor && ancestor.symbol !== tree.symbol(callee)) ancestor = ancestor.parent;
      const target = ancestor ?? branch.child(tree.frameKey[callee]);
      merged.add(target);
      nodes.push(callee);
      branches.push(target);
    }
  }
  for (const it of [...merged].reverse()) if (it.parent) it.parent.total += it.total;
  return root;
}
