"""Two gloo ranks under DistributedDataParallel, against one process on the joined batches."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gpupca.nn import PCA, Whitening
from tests.nn.references import assert_near, normal
from tests.support.ranks import run_ranks

# The rows of each rank, in each of the micro-batches that one step accumulates.
SIZES = {
    "equal": [(10, 10)],
    "unequal": [(17, 3)],
    "one row and none": [(1, 12), (9, 0)],
    "accumulated": [(8, 9), (12, 5), (6, 6)],
    "masked": [(12, 8)],
    "checkpointed": [(8, 9), (12, 5)],
    "nan": [(8, 9)],
    "after nan": [(8, 9)],
}


class Network(torch.nn.Module):
    def __init__(self, sync):
        super().__init__()
        self.weight = torch.nn.Parameter(normal(6, 6, seed=1))
        self.whitening = Whitening(6, group_size=3, sync=sync)
        self.steady = PCA(6, 4, sync=sync)
        self.pca = PCA(4, 2, whiten=True, momentum=None, sync=sync)

    def block(self, x, mask):
        return self.pca(
            self.steady(self.whitening(x @ self.weight, mask).tanh(), mask).tanh(), mask
        )

    def forward(self, x, mask, checkpointed):
        if checkpointed:
            return checkpoint(self.block, x, mask, use_reentrant=False)
        return self.block(x, mask)


def step(model, case, rank=None):
    """Outputs, input gradients, the weight's gradient and the state after one case."""
    model.zero_grad()
    outputs, grads = [], []
    for index, sizes in enumerate(SIZES[case]):
        x = normal(sum(sizes), 6, seed=index)
        # Rank 1 holds only padding.
        mask = torch.arange(len(x)) < 10 if case == "masked" else None
        if case == "nan":
            x[-1, 0] = torch.nan
        if rank is not None:
            x, mask = x.split(sizes)[rank], None if mask is None else mask.split(sizes)[rank]
        accumulating = rank is not None and index < len(SIZES[case]) - 1
        with model.no_sync() if accumulating else nullcontext():
            output = model(x.requires_grad_(), mask, case == "checkpointed")
            output.sin().sum().backward()
        outputs.append(output.detach())
        grads.append(x.grad)
    network = model if rank is None else model.module
    state = {name: value.clone() for name, value in network.state_dict().items()}
    return outputs, grads, network.weight.grad, state


def run_rank(rank, folder):
    model = DistributedDataParallel(Network(sync=True))
    torch.save({case: step(model, case, rank) for case in SIZES}, folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, 2, folder)
    alone = Network(sync=False)
    joined = {case: step(alone, case) for case in SIZES}
    return joined, torch.load(folder / "0.pt"), torch.load(folder / "1.pt")


@pytest.mark.parametrize("case", [case for case in SIZES if case != "nan"])
def test_two_ranks_equal_one_process(results, case):
    joined, *ranks = (result[case] for result in results)
    for part in (0, 1):
        for expected, *pieces in zip(joined[part], *(rank[part] for rank in ranks), strict=True):
            assert_near(torch.cat(pieces), expected, 1e-9)
    for _, _, weight_grad, state in ranks:
        assert_near(2 * weight_grad, joined[2], 1e-9)  # Ranks average their gradients.
        torch.testing.assert_close(state, joined[3], rtol=1e-9, atol=1e-9)


def test_nan_on_one_rank_reaches_both_and_is_tracked_by_neither(results):
    for rank in results[1:]:
        outputs, _, weight_grad, state = rank["nan"]
        assert outputs[0].isnan().all()
        assert weight_grad.isnan().all()
        torch.testing.assert_close(state, rank["checkpointed"][3], rtol=0, atol=0)


def test_sync_without_a_process_group_is_one_process():
    x = normal(9, 4)
    assert torch.equal(Whitening(4, sync=True)(x), Whitening(4)(x))
