import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save_arrow, save_parquet

FLOAT = pa.float32()
MATRICES = ROWS.reshape(50, 2, 3)
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize(
    ("column", "width"),
    [
        (pa.array(ROWS.tolist(), pa.list_(FLOAT)), 6),
        (pa.array(ROWS.tolist(), pa.large_list(FLOAT)), 6),
        (pa.array(ROWS.tolist(), pa.list_view(FLOAT)), 6),
        (pa.array(ROWS.tolist(), pa.large_list_view(FLOAT)), 6),
        (pa.array(ROWS.tolist(), pa.list_(FLOAT, 6)), 6),
        (TENSORS(ROWS), 6),
        (TENSORS(MATRICES), 3),
        (pa.array(MATRICES.tolist(), pa.list_(pa.list_(FLOAT))), 3),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_every_type_of_vector(tmp_path, new, column, width):
    paths = [save_arrow(tmp_path / "a.arrow", pa.table({"n": range(50), "emb": column}), new)]
    if "view" not in str(column.type):  # Not every Arrow writes list views to Parquet.
        paths.append(save_parquet(tmp_path / "a.parquet", n=range(50), emb=column))
    for path in paths:
        assert_array_equal(read_all(path), ROWS.reshape(-1, width), strict=True)
        assert kept_of(gpupca.read(path, keep="n"), "n") == sorted([*range(50)] * (6 // width))
        assert all(batch.flags.writeable for batch in gpupca.read(path))


@pytest.mark.parametrize("compression", ["lz4", "zstd", "uncompressed"])
def test_a_feather_table(tmp_path, compression):
    table = pa.table({"name": list("ab" * 25), **dict(zip("uvwxyz", ROWS.T, strict=True))})
    feather.write_feather(table, tmp_path / "a.feather", compression=compression, chunksize=7)
    assert_array_equal(read_all(tmp_path, column=["z", "u"]), ROWS[:, [5, 0]], strict=True)
    dataset = gpupca.read(tmp_path, keep="*")
    assert (dataset.n_rows, dataset.feature_names) == (50, list("uvwxyz"))
    assert kept_of(dataset, "name") == list("ab" * 25)


def test_an_id_is_not_taken_for_the_data_beside_vectors_that_are_text(tmp_path):
    path = save_parquet(tmp_path / "a.parquet", id=range(50), emb=list(map(str, ROWS.tolist())))
    with pytest.raises(ValueError, match="may be the data, and 'id' only ids"):
        gpupca.read(path, keep="*")
    assert gpupca.read(path, keep="*", column="id").width == 1


def test_the_views_of_text_that_polars_writes_can_be_kept(tmp_path):
    pl = pytest.importorskip("polars")
    texts = [f"a text that is too long to lie in its view {n}" for n in range(50)]
    frame = pl.DataFrame({"emb": ROWS, "text": texts, "tags": [[text] for text in texts]})
    frame.with_columns(kind=pl.col("text").cast(pl.Categorical)).write_ipc(tmp_path / "a.arrow")
    dataset = gpupca.read(tmp_path, keep="*")
    assert_array_equal(np.concatenate(list(dataset)), ROWS, strict=True)
    assert kept_of(dataset, "text") == kept_of(dataset, "kind") == texts
    assert set(kept_of(dataset.sample(9), "text")) < set(texts)
    assert kept_of(dataset, "tags") == [[text] for text in texts]


def test_a_stream_that_is_cut_short_is_refused_on_opening(tmp_path):
    path = save_arrow(tmp_path / "a.arrow", pa.table({"emb": list(ROWS)}), pa.ipc.new_stream)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.arrow is truncated"):
        gpupca.read(path)
