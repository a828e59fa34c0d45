// Merges a profile's rows into one call tree: the root, then processes, then the visible functions.
// Mirrors analysis/call_tree.rs.
//
// A *leaf* is a node at which a stack ends. Leaves are numbered in the order of their nodes.

import { frameKeyOf, isInlinedCall, symbolOf } from "./data.js";
import { getOrInsert, memo } from "./memo.js";
import { ROOT, Tree, TreeBuilder } from "./tree.js";

/** @import { Sym } from "./data.js" */
/** @import { Profile } from "./profile.js" */

/**
 * Returns whether `--mine` hides the symbol.
 * @param {Sym} symbol
 */
export function isLibraryCode({ isUserSpace, kind, isOwn }) {
  return (isUserSpace || kind === "kernel") && !isOwn;
}

/**
 * Returns whether `--hide` can remove the symbol from stacks.
 * @param {Sym} symbol
 */
export function canHide({ kind }) {
  return !["everything", "process", "sleeping", "preempted"].includes(kind);
}

export class CallTree {
  /**
   * @param {Profile} profile
   * @param {boolean} withInlined
   * @param {boolean[]} isHidden Indexed by symbol. A hidden frame's weight goes to its caller.
   */
  constructor(profile, withInlined, isHidden) {
    this.profile = profile;
    this.withInlined = withInlined;
    this.isHidden = isHidden;
    const nodeOfRow = new Int32Array(profile.rows.count);
    this.tree = new Tree(this.#insertRows(nodeOfRow), nodeOfRow, profile.symbols.length);
    /** Per node, and one more: the number of leaves before it. */
    this.firstLeaf = new Int32Array(this.tree.size + 1);
    for (let row = 0; row < nodeOfRow.length; row++) this.firstLeaf[nodeOfRow[row] + 1] = 1;
    const leafNode = [];
    for (let node = 0; node < this.tree.size; node++) {
      if (this.firstLeaf[node + 1]) leafNode.push(node);
      this.firstLeaf[node + 1] = leafNode.length;
    }
    this.leafNode = Int32Array.from(leafNode);
    this.leafOfRow = nodeOfRow.map((node) => this.firstLeaf[node]);
    /** Per leaf, the node that gets its self weight. */
    this.selfNode = this.leafNode.map((node) => this.#findSelfNode(node));
    this.nodesOf = memo((/** @type {number} */ symbol) => this.tree.nodesOf(symbol));
  }

  /** @param {Int32Array} nodeOfRow Receives the node at which each row's stack ends. */
  #insertRows(nodeOfRow) {
    const { rows, stacks, frames, threads, threadRows } = this.profile;
    const builder = new TreeBuilder();
    const isVisible = Uint8Array.from(frames.frameKey, (it) => Number(this.isVisibleKey(it)));
    /** @type {Map<number, Int32Array[]>} */
    const byProcess = new Map();
    threads.forEach(({ processSymbol }, thread) => {
      getOrInsert(byProcess, processSymbol, () => []).push(threadRows[thread]);
    });
    // Handle one process at a time, so that flat arrays can cache each stack's node.
    const cachedProcess = new Int32Array(stacks.parent.length).fill(-1);
    const cachedNode = new Int32Array(stacks.parent.length);
    /** @type {number[]} */
    const pending = [];
    for (const [processSymbol, lists] of byProcess) {
      cachedProcess[0] = processSymbol;
      cachedNode[0] = processSymbol === 0 ? ROOT : builder.child(ROOT, frameKeyOf(processSymbol));
      for (const list of lists) {
        for (const row of list) {
          let stack = rows.stack[row];
          for (; cachedProcess[stack] !== processSymbol; stack = stacks.parent[stack])
            pending.push(stack);
          let node = cachedNode[stack];
          for (let next = pending.pop(); next !== undefined; next = pending.pop()) {
            const location = stacks.location[next];
            for (let frame = frames.first[location]; frame < frames.first[location + 1]; frame++) {
              if (isVisible[frame]) node = builder.child(node, frames.frameKey[frame]);
            }
            cachedProcess[next] = processSymbol;
            cachedNode[next] = node;
          }
          nodeOfRow[row] = node;
        }
      }
    }
    return builder;
  }

  /**
   * Returns the node that gets the self weight of `leaf`. For a wait this is the innermost
   * user-space function, since scheduler frames are uninformative.
   * @param {number} leaf
   */
  #findSelfNode(leaf) {
    if (!this.symbolAt(leaf).isWait) return leaf;
    for (let node = leaf; node !== ROOT; node = this.tree.parent[node]) {
      if (this.symbolAt(node).isUserSpace) return node;
    }
    return this.tree.parent[leaf];
  }

  /**
   * Returns, per leaf, whether it is in the subtree of any of `nodes`.
   * @param {number[]} nodes In ascending order.
   */
  markLeaves(nodes) {
    const marks = new Uint8Array(this.leafNode.length);
    let end = 0;
    for (const node of nodes) {
      if (node < end) continue;
      end = this.tree.end[node];
      marks.fill(1, this.firstLeaf[node], this.firstLeaf[end]);
    }
    return marks;
  }

  /** @param {number} node */
  symbolAt(node) {
    return this.profile.symbols[this.tree.symbol(node)];
  }

  /** @param {number} frameKey */
  isVisibleKey(frameKey) {
    return !this.isHidden[symbolOf(frameKey)] && (this.withInlined || !isInlinedCall(frameKey));
  }

  /** @param {number} frame */
  isVisible(frame) {
    return this.isVisibleKey(this.profile.frames.frameKey[frame]);
  }

  /**
   * Returns the visible symbols of a stack, outermost first.
   * @param {number} innermost
   */
  symbolsOf(innermost) {
    const { stacks, frames } = this.profile;
    const symbols = [];
    for (let stack = innermost; stack !== 0; stack = stacks.parent[stack]) {
      const location = stacks.location[stack];
      for (let frame = frames.first[location + 1] - 1; frame >= frames.first[location]; frame--) {
        if (this.isVisible(frame)) symbols.push(symbolOf(frames.frameKey[frame]));
      }
    }
    return symbols.reverse();
  }
}
