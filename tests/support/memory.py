"""The most memory that a call allocates through Python and NumPy."""

import tracemalloc

from threadpoolctl import threadpool_limits


def peak_bytes(work):
    tracemalloc.start()
    try:
        with threadpool_limits(2):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
