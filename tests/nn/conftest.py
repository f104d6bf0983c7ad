from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(params=["cpu", "gpu-cuda"])
def device(request):
    if request.param != "cpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch has no cuda device")
    return request.param.removeprefix("gpu-")
