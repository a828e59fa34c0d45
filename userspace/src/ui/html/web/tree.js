// A call tree in flat arrays, with parents before their children. Mirrors analysis/tree.rs.

export const ROOT = 0;

/** Lookup scans this many of a node's newest children, then falls back to a map. */
const SCANNED_CHILDREN = 8;

export class Tree {
  size = 1;
  parent = new Int32Array(1024);
  call = new Int32Array(1024);
  // ROOT is never a child or sibling, so it terminates these lists.
  firstChild = new Int32Array(1024);
  nextSibling = new Int32Array(1024);
  /** @type {Map<number, number>} */
  #olderChildren = new Map();

  /** @param {number} symbol The root's symbol. */
  constructor(symbol) {
    this.call[ROOT] = symbol << 1;
  }

  /** @param {number} node */
  symbol(node) {
    return this.call[node] >> 1;
  }

  /**
   * Returns the child of `parent` for `call`, adding it if needed.
   * @param {number} parent
   * @param {number} call
   */
  child(parent, call) {
    let scanned = 0;
    for (let node = this.firstChild[parent]; node !== ROOT; node = this.nextSibling[node]) {
      if (this.call[node] === call) return node;
      if (++scanned < SCANNED_CHILDREN) continue;
      const older = this.#olderChildren.get(parent * 2 ** 26 + call);
      if (older !== undefined) return older;
      this.#olderChildren.set(parent * 2 ** 26 + this.call[node], node);
      break;
    }
    if (this.size === this.call.length) this.#grow();
    const node = this.size++;
    this.parent[node] = parent;
    this.call[node] = call;
    this.nextSibling[node] = this.firstChild[parent];
    this.firstChild[parent] = node;
    return node;
  }

  #grow() {
    for (const name of /** @type {const} */ (["parent", "call", "firstChild", "nextSibling"])) {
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
 * @param {Int32Array} parent
 * @param {Float64Array} own
 */
export function inclusiveWeights(parent, own) {
  const total = own.slice();
  for (let node = own.length - 1; node > ROOT; node--) total[parent[node]] += total[node];
  return total;
}
