import os
import re
import shutil

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn's array API checks need it at import
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it defines its functions

import pytest

from gpupca.backends.checks import SELF_TESTS
from tests.support.libraries import LIBRARIES


@pytest.fixture(params=LIBRARIES)
def library(request, monkeypatch):
    """Each array library and device in turn. One that is absent skips, with the reason."""
    yield LIBRARIES[request.param](request.param, monkeypatch)
    assert SELF_TESTS.failures() == []  # a fit would go on without the kernel, and pass


def pytest_collection_modifyitems(config, items):
    """Put the tests that interpret Triton first, so that one worker makes the slow self-tests."""
    interpreted = re.compile(r"simulated-h100|test_(kernels|budgets|checks|dispatch|estimates)\.py")
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not interpreted.search(item.nodeid))
