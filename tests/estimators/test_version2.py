"""Files of format version 2, from `ROWS`. Never write them again."""

from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist

import gpupca
from gpupca.cli import main
from tests.support.reference import reference

FOLDER = Path(__file__).parent / "version2"
ROWS = np.array([[2, 3, 1], [3, 4, 0], [4, 5, 2], [5, 6, 1], [6, 5, 7], [9, 1, 4]], np.float64)


def test_int8_codes_of_all_the_components_keep_the_distances():
    compressor = gpupca.load(FOLDER / "int8.safetensors")
    codes = compressor.transform(ROWS)
    assert (codes.dtype, np.abs(codes).max()) == (np.int8, 127)
    assert np.allclose(pdist(codes / compressor.scale_), pdist(ROWS), atol=2 / compressor.scale_)


def test_cosine_codes_are_those_that_the_file_s_release_gave():
    compressor = gpupca.load(FOLDER / "cosine.safetensors")
    given = [[46, -120], [62, -112], [36, -123], [48, -119], [-17, -127], [-50, -118], [0, 0]]
    assert compressor.transform(np.vstack([ROWS, [0, 0, 0]])).tolist() == given
    assert compressor.distance_ == "euclidean"


def test_a_rotated_fit_of_the_first_four_rows_takes_the_others(tmp_path):
    old = gpupca.load(FOLDER / "rotated.safetensors")
    assert np.allclose(old.transform(ROWS), reference(ROWS[:4]).scores(ROWS, 2) @ old.rotation_)
    np.save(tmp_path / "rest.npy", ROWS[4:])
    paths = tmp_path / "rest.npy", "--update", FOLDER / "rotated.safetensors", "-o", tmp_path / "m"
    assert main(["fit", *map(str, paths)]) == 0
    new = gpupca.load(tmp_path / "m")
    assert np.allclose(new.transform(ROWS), reference(ROWS).scores(ROWS, 2) @ new.rotation_)
