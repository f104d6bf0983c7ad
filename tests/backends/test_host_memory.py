"""The memory that a container leaves, from cgroup files as Linux writes them."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gpupca import PCA
from gpupca.backends import host_memory

MB = 2**20
MACHINE = 64_000
NO_LIMIT = 2**63 - 4096


def v2(folder, limit, usage, cached=0):
    return {
        f"{folder}/memory.max": "max" if limit is None else limit * MB,
        f"{folder}/memory.current": usage * MB,
        f"{folder}/memory.stat": f"file {usage * MB}\nactive_file {cached * MB // 2}\n"
        f"inactive_file {cached * MB // 2}",
    }


def v1(folder, limit, usage, cached=0, above=None):
    own = NO_LIMIT if limit is None else limit * MB
    return {
        f"memory/{folder}/memory.limit_in_bytes": own,
        f"memory/{folder}/memory.usage_in_bytes": usage * MB,
        f"memory/{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {cached * MB}\n"
        f"hierarchical_memory_limit {own if above is None else above * MB}",
    }


@pytest.fixture
def container(tmp_path, monkeypatch):
    def set_up(membership, files):
        if membership is not None:
            (tmp_path / "membership").write_text(f"{membership}\n")
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE * MB))
    return set_up


CASES = {
    "not Linux": (None, {}, MACHINE),
    "v2 container": ("0::/", v2(".", 1000, 300), 700),
    "v2 without a limit": ("0::/", v2(".", None, 300), MACHINE),
    "v2 above the machine's": ("0::/", v2(".", 100_000, 300), MACHINE),
    "v2 full of cached files": ("0::/", v2(".", 1000, 1000, cached=800), 800),
    "v2 over its limit": ("0::/", v2(".", 1000, 1001), 0),
    "v2 limit on a parent": ("0::/job/step", v2("job", 500, 400) | v2("job/step", 900, 50), 100),
    "v2 without statistics": ("0::/", {"memory.max": 900 * MB, "memory.current": 100 * MB}, 800),
    "v1 container": ("5:cpu:/docker/a\n4:memory:/docker/a", v1(".", 1000, 300, cached=100), 800),
    "v1 without a limit": ("4:memory:/", v1(".", None, 300), MACHINE),
    "v1 beside v2": ("4:memory:/job\n0::/job", v1(".", None, 9000) | v1("job", 500, 100), 400),
    "v1 hidden parent": ("4:memory:/pod/a", v1(".", None, 100, above=600), 500),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_available_memory_is_the_least_that_any_limit_leaves(
    container, membership, files, expected
):
    container(membership, files)
    assert host_memory.available_memory() == expected * MB


def test_a_fit_is_refused_by_the_memory_of_the_container(container):
    container("0::/", v2(".", 1000, 900))
    with pytest.raises(ValueError, match=r"only 0\.1 GB is free"):
        PCA(svd_solver="covariance_eigh").fit(np.broadcast_to(np.arange(4000.0), (5000, 4000)))
