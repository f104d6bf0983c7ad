"""Whether a command's job is large enough to repay the start of a GPU library."""

from gpupca.backends import HOST
from gpupca.io.dataset import Dataset

# Loading a CPU build of torch took 1.4 s. A CUDA build and its card are taken to need this long.
_GPU_START_SECONDS = 2.0


def device_for(asked: str, dataset: Dataset, kept_rows: int = 0) -> str | None:
    """Return the estimator's `device`, which for "auto" is None if the CPU would be done sooner.

    The price is that of a fit, or of products with the `kept_rows` of a kernel if they are more.
    The files' sizes stand in for a count of their rows, which may take a pass.
    """
    if asked != "auto":
        return asked
    entries = sum(shard.path.stat().st_size for shard in dataset.shards) // dataset.dtype.itemsize
    side, costs = min(dataset.width, entries // dataset.width), HOST.costs
    price = entries * max(side, kept_rows) * costs.single + costs.eigh(side)
    return asked if price > _GPU_START_SECONDS else None
