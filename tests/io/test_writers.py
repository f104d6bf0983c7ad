import csv
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from gpupca.io.shard import Batch
from gpupca.io.table_writer import write_csv
from gpupca.io.writers import ScoreSchema
from tests.io.files import ROWS


def written(path, values, **kept):
    schema = ScoreSchema(["p", "q"], values.dtype, "", SimpleNamespace(keep=list(kept)))
    write_csv(path, ".csv", schema, [Batch(values, kept)])
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_codes_are_written_as_integers(tmp_path, dtype):
    codes = np.arange(256).astype(dtype).reshape(-1, 2)
    assert written(tmp_path / "t.csv", codes) == codes.astype(str).tolist()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_scores_are_written_in_the_fewest_digits_that_read_back(tmp_path, dtype):
    scores = np.vstack([ROWS[:, :2] * 1e-4, [[0.1, 6e4]]]).astype(dtype)
    rows = written(tmp_path / "t.csv", scores, id=pa.array([None, "=1", "\xa0=1", *"0" * 48]))
    assert [row[0] for row in rows[:4]] == ["", "'=1", "'\xa0=1", "0"]
    shortest = [[float(str(value)) for value in row] for row in scores]
    assert [list(map(float, row[1:])) for row in rows] == shortest
