"""Runs two equally expensive chains of very short calls in a 3:1 ratio."""
import os
import time


def a3(x): return x + 1
def a2(x): return a3(x) + a3(x)
def a1(x): return a2(x) + a2(x)


def b3(x): return x + 1
def b2(x): return b3(x) + b3(x)
def b1(x): return b2(x) + b2(x)


def main():
    end = time.process_time() + float(os.environ["WORK"])
    while time.process_time() < end:
        for _ in range(500):
            a1(1); a1(1); a1(1); b1(1)


main()
