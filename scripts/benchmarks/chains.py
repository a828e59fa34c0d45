"""Runs two equally expensive chains of calls of 1 to 10 us in a 3:1 ratio.

    chains.py plain|recursive|exec|native|clock|threads|processes ROUNDS [DEPTH]

The chains never mix, so a stack that has both is impossible. With `exec`, each chain's leaf is compiled anew for every
call, and reuses the other's memory. With `native`, each leaf calls another function of zlib. With `clock`, each round
reads the thread's CPU clock. The chains run below DEPTH distinct functions, or one `recursive` function.

The first two modes print how many times longer the rounds took than they would have without interruption. The machine's
speed drifts by more than a profiler costs, so the latter is the median time of the 1,000 rounds around each.
"""
import array
import os
import random
import sys
import threading
import time
import zlib
from collections.abc import Callable

MODE, ROUNDS, DEPTH = sys.argv[1], int(sys.argv[2]), int((sys.argv + ["0"])[3])
DATA = bytes(8192)
LEAF = "def {0}3():\n    for _ in range(100): pass"


def leaf(chain: str) -> Callable[[], object]:
    scope: dict[str, Callable[[], object]] = {}
    exec(compile(LEAF.format(chain), "chains.py", "exec"), scope)
    return scope.pop(chain + "3")


if MODE == "native":
    def a3() -> object: return zlib.adler32(DATA)
    def b3() -> object: return zlib.crc32(DATA)
else:
    a3, b3 = leaf("a"), leaf("b")


def a2() -> None: (leaf("a") if MODE == "exec" else a3)()
def b2() -> None: (leaf("b") if MODE == "exec" else b3)()
def a1() -> None: a2(); a2()
def b1() -> None: b2(); b2()


# In a fixed order, periodic work such as garbage collection would always fall on the same chain.
ORDERS = [(b1, a1, a1, a1), (a1, b1, a1, a1), (a1, a1, b1, a1), (a1, a1, a1, b1)]


def work() -> None:
    for number in range(ROUNDS):
        for chain in ORDERS[random.getrandbits(2)]: chain()
        ends[number] = clock()


def nested(depth: int) -> Callable[[], None]:
    """Returns `work` below `depth` distinct functions."""
    inner = work
    for level in range(depth):
        scope = {"inner": inner}
        exec(compile(f"def level{level}(): inner()", f"module{level // 8}.py", "exec"), scope)
        inner = scope[f"level{level}"]
    return inner


def descend(depth: int) -> None:
    descend(depth - 1) if depth > 1 else work()


clock = time.thread_time if MODE == "clock" else time.perf_counter
ends = array.array("d", bytes(8 * ROUNDS))
if MODE == "threads":
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
elif MODE == "processes":
    workers = range(3 * len(os.sched_getaffinity(0)))
    for _ in workers:
        if not os.fork(): work(); os._exit(0)
    for _ in workers: os.wait()
elif MODE == "recursive":
    descend(DEPTH)
else:
    nested(DEPTH)()
if MODE in ("plain", "recursive"):
    rounds = [end - start for start, end in zip(ends, ends[1:])]
    windows = (sorted(rounds[first:first + 1000]) for first in range(0, len(rounds), 1000))
    print("stretch", sum(rounds) / sum(len(window) * window[len(window) // 2] for window in windows))
