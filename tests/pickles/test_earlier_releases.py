"""What the releases 18a8819 (version 1) and 8121698 (version 2) pickled.

The files beside this one came from `cases.write` under each release, and the estimators then went
through tools/upgrade_pickle.py. Never write them again.
"""

import io
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.pickles import cases
from tests.pickles.cases import X
from tests.support.pickles import assert_whole, gpupca_names

pytestmark = pytest.mark.filterwarnings("ignore:The distances are not Euclidean")
HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
TOOL = ROOT / "tools/upgrade_pickle.py"
COMMITS = {1: "18a8819", 2: "8121698"}
# One process writes and converts all the files, since each would spend seconds on imports.
WRITE_AND_UPGRADE = """
import runpy, sys
from pathlib import Path
from tests.pickles import cases
cases.write(Path())
upgrade = runpy.run_path(sys.argv[1])["upgrade"]
for name in "two.pickle", "raw.joblib", "compressed.joblib":
    upgrade(name, "new-" + name)
"""


@pytest.mark.parametrize("version", COMMITS)
def test_upgraded_estimators_open(version):
    content = pickle.loads((HERE / f"upgraded{version}.pickle").read_bytes())
    assert_whole(content["models"], content["results"], rtol=1e-9)


@pytest.mark.parametrize("version", COMMITS)
def test_pickled_layers_open_unchanged_and_train(version):
    torch = pytest.importorskip("torch")
    content = torch.load(HERE / f"layers{version}.pt", weights_only=False)
    rows = torch.from_numpy(X).float()
    for name, layer in content["layers"].items():
        assert_allclose(layer(rows).detach(), content["outputs"][name], atol=1e-5)
        layer.load_state_dict(layer.state_dict())
        layer.train()(rows.clone().requires_grad_()).sum().backward()
        assert layer.eval()(rows).isfinite().all()


@pytest.mark.parametrize("version", COMMITS)
def test_state_dicts_load_into_new_layers(version):
    torch = pytest.importorskip("torch")
    content = torch.load(HERE / f"layers{version}.pt", weights_only=False)
    for name, layer in cases.layers().items():
        layer.load_state_dict(content["states"][name])
        found = layer.eval()(torch.from_numpy(X).float())
        assert_allclose(found, content["outputs"][name], atol=1e-5)


def run_under(release, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(release), str(ROOT)])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module", params=COMMITS.values())
def release(request, tmp_path_factory):
    """A folder with that release's package, the files that it wrote, and their upgrades."""
    command = ["git", "-C", ROOT, "archive", request.param, "gpupca"]
    if not TOOL.exists() or not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("needs the git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    done = run_under(folder, "-c", WRITE_AND_UPGRADE, TOOL)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_tool(release):
    """One test, so that parallel workers do not each run the old release."""
    two = io.BytesIO((release / "new-two.pickle").read_bytes())
    names = gpupca_names(two.getvalue())
    assert len(names) >= 6
    assert {name.rpartition(".")[0] for name in names} == {"gpupca"}
    contents = [joblib.load(release / f"new-{kind}.joblib") for kind in ("raw", "compressed")]
    for content in [pickle.load(two), *contents]:
        assert_whole(content["models"], content["results"], rtol=1e-9)
        assert_allclose(content["pipeline"].predict(X), X[:, 0])
        if "torch" in content:
            assert type(content["torch"].components_).__name__ == "Tensor"
    assert pickle.load(two).n_components_ == 2
    mapped = joblib.load(release / "new-raw.joblib", mmap_mode="r")
    assert isinstance(mapped["results"]["pca"], np.memmap)
    assert (release / "new-compressed.joblib").read_bytes()[:1] != pickle.PROTO

    before = (release / "plain.pickle").read_bytes()
    assert "exists" in run_under(release, TOOL, "two.pickle", "plain.pickle").stderr
    assert (release / "plain.pickle").read_bytes() == before
    with pytest.raises((ImportError, ValueError), match=r"tools/upgrade_pickle\.py"):
        pickle.loads(before)
