"""A cluster of worker processes, of which one dies in the middle of a fit."""

import os

import numpy as np
import pytest

from gpupca import PCA
from tests.support.reference import assert_contract, with_deviations

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        yield client


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_a_lost_worker_changes_no_bit(client, solver, tmp_path):
    X = with_deviations(1200, np.geomspace(10, 0.01, 40)) + 100
    lazy, victim = da.from_array(X, (100, -1)), tmp_path / "victim"

    def die_once(block):
        """After this worker has finished other chunks, whose summaries die with it."""
        seen = tmp_path / str(os.getpid())
        with seen.open("a") as file:
            file.write(".")
        if seen.stat().st_size == 4:
            try:
                victim.symlink_to(seen)
            except FileExistsError:
                return block
            os._exit(1)
        return block

    model = PCA(3, svd_solver=solver).fit(lazy.map_blocks(die_once, meta=X[:0]))
    assert int(victim.readlink().name) not in client.run(os.getpid).values()
    expected = assert_contract(model, X)
    with dask.config.set(scheduler="synchronous"):
        alone = PCA(3, svd_solver=solver).fit(lazy)
    np.testing.assert_array_equal(model.components_, alone.components_)
    np.testing.assert_allclose(model.transform(lazy).compute(), expected.scores(X, 3), atol=1e-9)
    np.testing.assert_allclose(model.remove(lazy, [0]).compute(), model.remove(X, [0]))


def test_an_error_on_a_worker_reaches_the_caller(client):
    X = np.ones((100, 3))
    X[77, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 77, column 1"):
        PCA(1).fit(client.persist(da.from_array(X, (30, -1))))
