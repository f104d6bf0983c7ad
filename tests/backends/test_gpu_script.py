"""ci/gpu installs its packages without their dependencies, so it must list those itself."""

import re
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SCRIPT = Path(__file__).parents[2] / "ci" / "gpu"
# A machine with torch's CUDA build is expected to have these.
PROVIDED = {"numpy", "scipy", "pyarrow", "torch", "filelock", "typing-extensions"}


@pytest.mark.skipif(not SCRIPT.exists(), reason="not in a checkout")
def test_every_dependency_is_listed():
    listed = set(re.search(r"packages=\((.*?)\)", SCRIPT.read_text(), re.DOTALL)[1].split())
    needed = set()
    for name in ["gpupca", *listed]:
        try:
            requirements = map(Requirement, requires(name) or [])
        except PackageNotFoundError:
            continue
        applying = (r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""}))
        needed |= {canonicalize_name(requirement.name) for requirement in applying}
    assert needed - listed - PROVIDED <= {"pytz", "tzdata"}  # Older pandas needs those.
