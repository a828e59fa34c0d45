// Every change of state redraws the page, so costly results are kept until their inputs change.

/**
 * Remembers the last result of `compute`, for as long as its arguments are identical.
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
 * The value under `key`, which `create` makes if it is new.
 * @template Key, Value
 * @param {Map<Key, Value>} map
 * @param {Key} key
 * @param {() => Value} create
 */
export function entry(map, key, create) {
  let value = map.get(key);
  if (value === undefined) {
    value = create();
    map.set(key, value);
  }
  return value;
}
