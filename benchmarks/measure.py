"""Time and peak memory of one call, and the table that shows them. Memory is read from Linux."""

import ctypes
import gc
import os
import platform
import re
import statistics
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_info

SLOW_SECONDS = 15


@dataclass
class Row:
    work: str
    name: str
    seconds: float
    megabytes: float
    error: float
    route: str = ""


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(call):
    """The rise in resident memory, whichever library allocates it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    result = call()
    return _resident("VmHWM") - before, result


def median_seconds(call, budget, wait=lambda: None, least=3):
    """The median of as many runs as fit the budget."""
    times = []
    while len(times) < least or sum(times) < budget:
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(calls, rounds=7):
    """For each call: its median seconds, its bytes and its result.

    The calls take turns, so that a slow spell of the machine reaches them all. A first run warms
    up, unless it is too slow to repeat.
    """
    firsts, times = [], [[] for _ in calls]
    for call in calls:
        start = time.perf_counter()
        firsts.append((*peak_bytes(call), time.perf_counter() - start))
    for _ in range(rounds):
        for call, taken, (_, _, first) in zip(calls, times, firsts, strict=True):
            if first < SLOW_SECONDS and sum(taken) < 2 * SLOW_SECONDS:
                time.sleep(0.25)  # the last library's threads spin for a while
                taken.append(median_seconds(call, budget=0.2, least=1))
    return [
        (statistics.median(taken or [first]), size, result)
        for taken, (size, result, first) in zip(times, firsts, strict=True)
    ]


def describe_machine(*packages):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kernels = {f"{p['internal_api']} {p.get('architecture', '')}" for p in threadpool_info()}
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores")
    print(f"{', '.join(sorted(kernels))}; {versions}\n")


def print_header(baseline):
    print(f"| Work | Library | Time (ms) | Speed against {baseline} | Extra memory (MB) | Error |")
    print("|---|---|--:|--:|--:|--:|")


def print_rows(rows):
    """The first row is the baseline."""
    for index, row in enumerate(rows):
        name = f"{row.name} ({row.route})" if row.route else row.name
        digits = 3 if row.seconds < 0.001 else 2 if row.seconds < 0.01 else 0
        print(
            f"| {'' if index else row.work} | {name} | {1e3 * row.seconds:,.{digits}f} "
            f"| {rows[0].seconds / row.seconds:.2f} | {row.megabytes:,.0f} | {row.error:.0e} |",
            flush=True,
        )
