// Caching helpers. Every state change re-renders the report, so expensive results are memoized.

/**
 * Caches the last result of `compute` while its arguments are identical.
 * @template {unknown[]} Arguments
 * @template Result
 * @param {(...all: Arguments) => Result} compute
 * @returns {(...all: Arguments) => Result}
 */
export function memo(compute) {
  /** @type {{all: Arguments, result: Result} | undefined} */
  let last;
  return (...all) => {
    if (!last?.all.every((argument, index) => argument === all[index])) {
      last = { all, result: compute(...all) };
    }
    return last.result;
  };
}

/**
 * @template Key, Value
 * @param {Map<Key, Value>} map
 * @param {Key} key
 * @param {() => Value} create
 */
export function getOrInsert(map, key, create) {
  let value = map.get(key);
  if (value === undefined) {
    value = create();
    map.set(key, value);
  }
  return value;
}
