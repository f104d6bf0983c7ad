import numpy as np
from array_api_compat import array_namespace

from gpupca.solvers.eigen.conjugate_gradients import conjugate_gradients

RNG = np.random.default_rng(0)
MATRIX = np.cov(RNG.standard_normal((12, 30)))
SHIFTS = np.array([[0.01], [1e4], [1], [3]])  # The systems converge after different steps.
TARGETS = RNG.standard_normal((4, 12)) * [[1e200], [1e-200], [0], [1]]


def test_each_row_has_its_own_system_and_stops_when_solved(library):
    matrix, shifts, targets = map(library.array, (MATRIX, SHIFTS, TARGETS))
    xp, sizes = array_namespace(matrix), []

    def multiply(vectors, indices):
        sizes.append(indices.shape[0])
        return vectors @ matrix + xp.take(shifts, indices, axis=0) * vectors

    found = library.host(conjugate_gradients(multiply, targets, 1e-13, 100))
    for row, shift, target in zip(found, SHIFTS, TARGETS, strict=True):
        expected = np.linalg.solve(MATRIX + shift * np.eye(12), target)
        np.testing.assert_allclose(row, expected, rtol=1e-9)
    assert sizes[0] == 3  # The zero target is solved from the start.
    assert sizes[-1] < 3


def test_the_product_can_give_up():
    assert conjugate_gradients(lambda *_: None, TARGETS, 1e-13, 100) is None
