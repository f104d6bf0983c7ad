import numpy as np
import pytest
import scipy.sparse

from gpupca import double_center
from tests.support.pairwise import assert_near, centred

M = np.random.default_rng(0).standard_normal((30, 30))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_is_h_m_h_even_under_an_offset(library, dtype):
    values = (M + (10 if dtype == "float16" else 1e4)).astype(dtype)
    given = library.array(values)
    result = double_center(given)
    assert library.owns(result)
    assert library.host(result).dtype == np.promote_types(dtype, "float32")
    assert_near(library.host(result), centred(values))
    np.testing.assert_array_equal(library.host(given), values)


def test_integers_lists_and_sparse_matrices():
    values = np.random.default_rng(0).integers(0, 255, (9, 9), np.uint8)
    for given in (values, values.tolist(), scipy.sparse.csr_array(values)):
        assert_near(double_center(given), centred(values))


def test_gradients_pass():
    torch = pytest.importorskip("torch")
    assert torch.autograd.gradcheck(double_center, torch.tensor(M[:4, :4], requires_grad=True))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (M[:5], "square"),
        (M[0], "Reshape your data"),
        ([[0, 1], [np.nan, 0]], "NaN at row 1, column 0"),
        (np.float32(3e38) * (2 * np.eye(9, dtype="float32") - 1), "overflow float32"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(ValueError, match=message):
        double_center(values)
