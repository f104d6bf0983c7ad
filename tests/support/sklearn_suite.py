"""scikit-learn's own installed tests, run against our classes."""

import re
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import pytest
from sklearn import conftest as sklearn_conftest


def adopt(module_name, namespace, **replacements):
    """Copy that module's tests into `namespace`, with classes such as PCA=gpupca.PCA swapped in."""
    spec = find_spec(module_name)
    module = module_from_spec(spec)
    package = import_module(module_name.partition(".tests.")[0])
    with pytest.MonkeyPatch.context() as patch:
        for name, replacement in replacements.items():
            patch.setattr(package, name, replacement)
        spec.loader.exec_module(module)
    for name, replacement in replacements.items():
        assert getattr(module, name) is replacement
    namespace.update(
        {name: test for name, test in vars(module).items() if name.startswith("test_")}
    )
    namespace["global_dtype"] = sklearn_conftest.global_dtype
    namespace["global_random_seed"] = pytest.fixture(name="global_random_seed")(lambda: 42)


def expecting_failures(reasons):
    """An autouse fixture that marks, strictly, the tests whose whole names match a pattern."""

    @pytest.fixture(autouse=True)
    def mark(request):
        for pattern, reason in reasons.items():
            if re.fullmatch(pattern, request.node.name):
                request.applymarker(pytest.mark.xfail(reason=reason, strict=True))

    return mark
