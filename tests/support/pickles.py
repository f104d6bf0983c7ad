"""Checks of pickles, and of the estimators that come out of them."""

import pickletools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.pickles import cases
from tests.pickles.cases import WEIGHTS, WIDE, X
from tests.support.reference import assert_contract


def gpupca_names(content):
    """Return the gpupca globals that a pickle of protocol 4 or later names, without loading it."""
    names, memo, stack = set(), [], []
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name == "MEMOIZE":
            memo.append(stack[-1])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                names.add(".".join(stack[-2:]))
            stack.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    return {name for name in names if name.startswith("gpupca")}


def assert_whole(models, expected, rtol):
    """Check copies of `cases.estimators()` against the `cases.results` of the originals."""
    found = cases.results(models)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        tolerance = rtol and (1e-5 if values.dtype == np.float32 else rtol)
        assert found[name].dtype == values.dtype
        assert_allclose(found[name], values, 0, tolerance * np.abs(values).max(), err_msg=name)
    tagged = models["subclass"]
    assert (tagged.tag, tagged.note, tagged._private_note) == ("red", [1, 2], "kept")
    assert models["unfitted"].fit_transform(X).shape == (12, 3)
    assert_contract(models["stream"].partial_fit(X[8:]), X)
    assert_contract(models["stream copy"].merge(models["other stream copy"]), X)
    assert_contract(models["wide stream"], WIDE, WEIGHTS)
    with pytest.raises(ValueError, match="expecting 4 features"):
        models["empty stream"].partial_fit(WIDE)
