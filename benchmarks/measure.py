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


def median_seconds(call, budget=3.0, wait=lambda: None):
    """The median of as many runs as fit the budget, and at least three."""
    times = []
    while len(times) < 3 or sum(times) < budget:
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(call, slow=8.0):
    """Seconds, bytes and the result. The first run warms up, unless it is too slow to repeat."""
    time.sleep(0.3)  # the last library's threads spin for a while
    start = time.perf_counter()
    size, result = peak_bytes(call)
    first = time.perf_counter() - start
    return first if first > slow else median_seconds(call), size, result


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
        digits = 2 if row.seconds < 0.01 else 0
        print(
            f"| {'' if index else row.work} | {name} | {1e3 * row.seconds:,.{digits}f} "
            f"| {rows[0].seconds / row.seconds:.2f} | {row.megabytes:,.0f} | {row.error:.0e} |",
            flush=True,
        )
