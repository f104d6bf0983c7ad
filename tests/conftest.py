import os

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn's array API checks need it at import

import pytest

from tests.support.libraries import LIBRARIES


@pytest.fixture(params=LIBRARIES)
def library(request, monkeypatch):
    """Each array library and device in turn. One that is absent skips, with the reason."""
    return LIBRARIES[request.param](request.param, monkeypatch)
