"""Every way in which Python's frames come to be on a stack, each for as long as WORK says."""
import os
import sys
import threading
import time

WORK = float(os.environ["WORK"])


def spin(seconds=WORK):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for _ in range(2000): pass  # the hot line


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
    """Each function is freed before the next, which gets its addresses, is made."""
    for number in range(40):
        name = "odd" if number % 2 else "evn"
        scope = {"spin": spin, "WORK": WORK}
        exec(f"def made_{name}(): spin(WORK / 20)", scope)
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


if sys.argv[1:] == ["forever"]:
    print("ready", flush=True)
    spin(1e9)
main()
