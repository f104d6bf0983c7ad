"""Every Arrow type of vector, as a NumPy array."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gpupca.data.arrow import vector_dtype, vectors_to_numpy

ROWS = np.arange(24).reshape(6, 4)
STARTS, SIZES = np.arange(0, 24, 4), np.full(6, 4)
LAYOUTS = {
    "list": lambda flat: pa.ListArray.from_arrays([*STARTS, 24], flat),
    "large list": lambda flat: pa.LargeListArray.from_arrays([*STARTS, 24], flat),
    "list view": lambda flat: pa.ListViewArray.from_arrays(STARTS, SIZES, flat),
    "large list view": lambda flat: pa.LargeListViewArray.from_arrays(STARTS, SIZES, flat),
    "fixed": lambda flat: pa.FixedSizeListArray.from_arrays(flat, 4),
    "tensor": lambda flat: pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(flat.type, [4]), pa.FixedSizeListArray.from_arrays(flat, 4)
    ),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@every_layout
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint64"])
def test_a_slice_is_read_without_a_copy(layout, dtype):
    X = ROWS.astype(dtype)
    array = layout(pa.array(X.ravel()))
    assert vector_dtype(array.type) == dtype
    for given in (array[2:5], pa.chunked_array([array])[2:5]):
        found = vectors_to_numpy(given, str)
        assert_array_equal(found, X[2:5], strict=True)
        assert np.shares_memory(found, X)
    assert_array_equal(vectors_to_numpy(pa.chunked_array([array[:1], array[1:]]), str), X)
    assert vectors_to_numpy(array[:0], str, (4,)).shape == (0, 4)


@every_layout
@pytest.mark.parametrize("dtype", ["float16", "int8", "bool"])
def test_nulls_are_masked_and_the_dtype_stays(layout, dtype):
    X = ROWS.astype(dtype)
    array = layout(pa.array(X.ravel(), mask=np.arange(24) == 13)).take([0, 1, None, 3, 4, 5])
    found, is_null = vectors_to_numpy(array[1:], str), np.zeros((6, 4), bool)
    is_null[2] = is_null[3, 1] = True
    assert_array_equal(found.mask, is_null[1:])
    assert_array_equal(found.compressed(), X[1:][~is_null[1:]], strict=True)
    assert vectors_to_numpy(array[2:3], str, (4,)).mask.tolist() == [[True] * 4]


def test_ragged_rows_are_refused_by_row():
    with pytest.raises(ValueError, match=r"^2 has a list of length 1, but others have length 2"):
        vectors_to_numpy(pa.array([None, [1, 2], [3]]), str)
    with pytest.raises(ValueError, match=r"^1 has a list of length 3, but others have length 2"):
        vectors_to_numpy(pa.array([[[1, 2], [3, 4]], [[5, 6], [7, 8, 9]]]), str)


@every_layout
def test_rows_must_have_the_shape_of_earlier_ones(layout):
    with pytest.raises(ValueError, match=r"^0 has .*, but other.* \(?5"):
        vectors_to_numpy(layout(pa.array(ROWS.ravel())), str, (5,))


def test_list_views_are_read_in_their_own_order():
    array = pa.ListViewArray.from_arrays(STARTS[::-1], SIZES, pa.array(ROWS.ravel()))
    assert_array_equal(vectors_to_numpy(array, str), ROWS[::-1])


def test_lists_of_lists_and_tensors_have_more_axes():
    X = np.arange(48.0).reshape(2, 2, 3, 4)
    assert_array_equal(vectors_to_numpy(pa.array(X[0].tolist())[1:], str), X[0, 1:])
    # Arrow's specification gives the stored shape (a, b, c) with this permutation as (c, a, b).
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1])
    array = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(X.ravel(), 24))
    assert_array_equal(vectors_to_numpy(array, str), np.einsum("nabc->ncab", X))


def test_a_hugging_face_matrix_column_has_three_axes():
    datasets = pytest.importorskip("datasets")
    X = ROWS.reshape(3, 2, 4).astype("float32")
    features = datasets.Features(a=datasets.Array2D((2, 4), "float32"))
    column = datasets.Dataset.from_dict({"a": X}, features).data.column("a")
    assert vector_dtype(column.type) == "float32"
    assert_array_equal(vectors_to_numpy(column[1:], str), X[1:], strict=True)


def test_decimals_are_read_as_float64():
    array = pa.array([[Decimal("0.5"), Decimal("-1.25")]])
    assert vector_dtype(array.type) == "float64"
    assert_array_equal(vectors_to_numpy(array, str), np.array([[0.5, -1.25]]), strict=True)


@pytest.mark.parametrize(
    "kind", [pa.float32(), pa.list_(pa.string()), pa.list_(pa.null()), pa.binary(8)]
)
def test_other_types_are_not_vectors(kind):
    assert vector_dtype(kind) is None
