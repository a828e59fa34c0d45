"""Exercises each kind of Python frame. Each case takes FAULTS page faults in readv."""
import mmap
import os
import threading

FAULTS = int(os.environ["FAULTS"])
PAGE = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)


def spin(faults=FAULTS):
    for _ in range(faults):
        PAGE.madvise(mmap.MADV_DONTNEED)
        os.write(0, b".")
        os.readv(0, [PAGE])  # the hot line


def key(item):
    spin()
    return item


def produce():
    yield spin()


async def inner():
    spin()


async def outer():
    await inner()


class Shape:
    def __init__(self):
        spin()

    def größe(self):
        spin()


def descend(depth):
    return descend(depth - 1) if depth else spin()


def in_thread():
    spin()


def in_child():
    spin()
    os._exit(0)


def reuse():
    """Frees each function before creating the next, which reuses its addresses."""
    for number in range(2 * FAULTS):
        name = "odd" if number % 2 else "evn"
        scope = {"spin": spin}
        exec(f"def made_{name}(): spin(1)", scope)
        (call_odd if number % 2 else call_evn)(scope[f"made_{name}"])
        scope.clear()


def call_odd(function): function()
def call_evn(function): function()


def main():
    sorted([1], key=key)
    list(produce())
    try:
        outer().send(None)
    except StopIteration:
        pass
    Shape().größe()
    descend(700)
    reuse()
    if not os.fork():
        in_child()
    os.wait()
    thread = threading.Thread(target=in_thread)
    thread.start()
    thread.join()


# The test attaches here.
os.write(0, b".")
os.read(0, 1)
# With perf, frames are read only after a first sample on the CPU.
spin(2)
main()
