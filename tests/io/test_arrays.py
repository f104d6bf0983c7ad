import subprocess
import sys
import zipfile
from argparse import Namespace
from collections import defaultdict, deque

import numpy as np
import pytest
import scipy.sparse
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt", ".parquet"])
@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "bool"])
def test_values_keep_their_stored_dtype(tmp_path, suffix, dtype):
    rows = (ROWS * 10).astype(dtype)
    assert_array_equal(read_all(save(tmp_path / f"a{suffix}", rows)), rows, strict=True)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("shape", [(50, 6), (10, 5, 6), (5, 2, 5, 6)])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_any_axes_order_and_endianness(tmp_path, suffix, shape, order, dtype):
    stored = np.array(ROWS.reshape(shape), dtype, order=order)
    assert_array_equal(read_all(save(tmp_path / f"a{suffix}", stored)), ROWS, strict=True)


def test_bfloat16_is_read_without_torch(tmp_path):
    rows = ROWS.astype(bfloat16)
    path = save(tmp_path / "a.safetensors", rows)
    assert_array_equal(read_all(path), rows, strict=True)
    script = "import sys, gpupca; list(gpupca.read(sys.argv[1])); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {"torch", "pyarrow", "sklearn"} & set(loaded)


def test_bfloat16_in_npy_needs_its_name(tmp_path):
    path = save(tmp_path / "a.npy", ROWS.astype(bfloat16))
    with pytest.raises(ValueError, match="input_dtype="):
        gpupca.read(path)
    assert_array_equal(read_all(path, input_dtype="bfloat16"), ROWS.astype(bfloat16), strict=True)


def test_several_matrices_need_a_choice_and_ids_do_not(tmp_path):
    ids = np.array([f"doc{i}" for i in range(50)])
    np.savez(tmp_path / "a.npz", x=ROWS, y=2 * ROWS, ids=ids)
    with pytest.raises(ValueError, match=r"'x', 'y'. Pick one with column="):
        gpupca.read(tmp_path)
    assert_array_equal(read_all(tmp_path, column="y"), 2 * ROWS)
    assert gpupca.read(tmp_path, drop="y").notes == ["not used: 'ids'"]
    assert kept_of(gpupca.read(tmp_path, column="x", keep="ids"), "ids") == ids.tolist()
    with pytest.raises(ValueError, match="cannot keep 'y'"):
        gpupca.read(tmp_path, keep="y")


def test_torch_views_parameters_and_nested_dicts(tmp_path):
    torch = pytest.importorskip("torch")
    view = torch.tensor(ROWS).bfloat16().T.contiguous().T[10:].reshape(8, 5, 6)
    torch.save({"step": 3, "model": {"emb": torch.nn.Parameter(view)}}, tmp_path / "a.pt")
    expected = ROWS[10:].astype(bfloat16)
    assert_array_equal(read_all(tmp_path, column="model.emb"), expected, strict=True)


def test_torch_s_old_format_is_named(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(3, 2), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="old format"):
        gpupca.read(tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (ROWS[0], r"shape \(6,\)"),
        (ROWS.astype(complex), "complex128"),
        (ROWS.astype(str), "real numbers"),
        (np.zeros((3, 3), "f4,f4"), "real numbers"),
    ],
)
def test_arrays_that_are_not_rows_of_numbers(tmp_path, values, message):
    with pytest.raises(ValueError, match=message):
        gpupca.read(save(tmp_path / "a.npy", values))


def test_rows_appended_past_the_shape_are_not_dropped(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, ROWS)
        np.save(file, ROWS)
    with pytest.raises(ValueError, match="where one array of"):
        gpupca.read(tmp_path)


def test_a_file_changed_after_opening_is_refused(tmp_path):
    path = save(tmp_path / "a.npy", ROWS)
    dataset = gpupca.read(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="has changed"):
        list(dataset)


class TouchesOnLoad:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt"])
def test_a_pickle_is_never_run(tmp_path, suffix):
    marker, path = tmp_path / "ran", tmp_path / f"a{suffix}"
    if suffix == ".pt":
        pytest.importorskip("torch").save(TouchesOnLoad(marker), path)
    else:
        save(path, np.array([[TouchesOnLoad(marker)]]))
    with pytest.raises(ValueError, match=r"Python objects|could run code"):
        read_all(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("intact", "damaged"),
    [(b"K\x32K\x06", b"K\x2dK\x06"), (ROWS[7].tobytes(), ROWS[8].tobytes())],
    ids=["45 rows for 50", "values"],
)
def test_damage_inside_a_torch_file_is_found(tmp_path, intact, damaged):
    path = save(tmp_path / "a.pt", ROWS)
    path.write_bytes(path.read_bytes().replace(intact, damaged))
    with pytest.raises(ValueError, match=r"a\.pt is truncated, damaged.*CRC"):
        read_all(path)


def test_a_torch_file_saved_without_checksums(tmp_path):
    serialization = pytest.importorskip("torch").serialization
    serialization.set_crc32_options(False)
    try:
        path = save(tmp_path / "a.pt", ROWS)
    finally:
        serialization.set_crc32_options(True)
    assert_array_equal(read_all(path), ROWS)


def test_a_compressed_torch_file_is_not_read_as_values(tmp_path):
    with (
        zipfile.ZipFile(save(tmp_path / "a.pt", ROWS)) as saved,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in saved.namelist():
            packed.writestr(name, saved.read(name))
    with pytest.raises(ValueError, match="compressed after saving"):
        gpupca.read(tmp_path / "b.pt")


@pytest.mark.parametrize("kind", [str, int])
def test_a_list_of_ids_in_a_torch_file(tmp_path, kind):
    torch, ids = pytest.importorskip("torch"), list(map(kind, range(50)))
    torch.save({"emb": torch.tensor(ROWS), "ids": ids}, tmp_path / "a.pt")
    assert kept_of(gpupca.read(tmp_path, keep="ids"), "ids") == ids
    assert gpupca.read(tmp_path).notes == ["not used: 'ids'"]


@pytest.mark.parametrize("dtype", [">f2", ">f8", ">i8", ">u2"])
def test_big_endian_rows_and_ids_come_in_native_order(tmp_path, dtype):
    rows = np.abs(10 * ROWS).astype(dtype)
    np.savez(tmp_path / "a.npz", x=rows, ids=np.arange(50, dtype=">i4"))
    batches = list(gpupca.read(tmp_path, keep="ids").batches())
    assert all(b.values.dtype.isnative for b in batches)
    assert_array_equal(np.concatenate([batch.values for batch in batches]), rows)
    assert_array_equal(np.concatenate([batch.kept["ids"] for batch in batches]), range(50))


def test_a_torch_file_from_a_big_endian_machine(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        pytest.importorskip("torch")
        patch.setattr(sys, "byteorder", "big")
        path = save(tmp_path / "a.pt", ROWS.byteswap())
    assert_array_equal(read_all(path), ROWS, strict=True)


def test_other_members_of_an_npz_do_not_stop_the_named_one(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, emb=ROWS, ids=np.arange(50), meta={"a": 1}, model="name", short=np.arange(3))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("about.json", "{}")
    assert_array_equal(read_all(path), ROWS)
    assert gpupca.read(path, keep="*").keep == ["ids"]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("broken.npy", "no array")
    assert_array_equal(read_all(path, column="emb"), ROWS)
    with pytest.raises(ValueError, match="Pick one"):
        gpupca.read(path)


def test_other_members_of_a_torch_file_do_not_stop_the_named_one(tmp_path):
    torch, marker = pytest.importorskip("torch"), tmp_path / "ran"
    others = {
        "ids": np.array(["a", "b"]),
        "args": Namespace(path=tmp_path, step=np.int64(3)),
        "graph": torch.eye(3).to_sparse(),
        "log": defaultdict(deque, loss=deque([0.5, 0.2])),
        "trap": TouchesOnLoad(marker),
    }
    torch.save({"emb": torch.tensor(ROWS), **others}, tmp_path / "a.pt")
    allowed = torch.serialization.get_safe_globals()
    assert_array_equal(read_all(tmp_path, column="emb"), ROWS)
    assert not marker.exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    for column, message in [(None, "Pick one"), ("ids", "could run code"), ("graph", "sparse")]:
        with pytest.raises(ValueError, match=message):
            gpupca.read(tmp_path, column=column)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_sound_torch_file_of_another_protocol_is_not_called_damaged(tmp_path, protocol):
    torch = pytest.importorskip("torch")
    torch.save(torch.tensor(ROWS), tmp_path / "a.pt", pickle_protocol=protocol)
    with pytest.raises(ValueError, match="pickle protocol"):
        gpupca.read(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".bvecs", "u1"), (".u8bin", "u1"), (".i8bin", "i1")]
)
def test_benchmark_files_of_bytes(tmp_path, suffix, dtype):
    rows = np.arange(300).reshape(100, 3).astype(dtype)
    assert_array_equal(read_all(save(tmp_path / f"a{suffix}", rows)), rows, strict=True)


def test_fvecs_as_faiss_writes_it_and_with_rows_of_another_length(tmp_path):
    path = tmp_path / "a.fvecs"
    pytest.importorskip("faiss.contrib.vecs_io").fvecs_write(str(path), ROWS)
    assert_array_equal(read_all(path), ROWS, strict=True)
    path.write_bytes(path.read_bytes() + save(tmp_path / "b.fvecs", ROWS[:7, :5]).read_bytes())
    with pytest.raises(ValueError, match="rows of another length than 6"):
        read_all(path)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_float8(tmp_path, name):
    rows = ROWS.astype(name)
    with pytest.raises(ValueError, match=r"8-bit values.*input_dtype="):
        gpupca.read(save(tmp_path / "a.npy", rows))
    assert_array_equal(read_all(tmp_path / "a.npy", input_dtype=name), rows, strict=True)
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(rows.view(np.uint8)).view(getattr(torch, name))
    torch.save(tensor, tmp_path / "a.pt")
    pytest.importorskip("safetensors.torch").save_file({"x": tensor}, tmp_path / "a.safetensors")
    for file in "a.pt", "a.safetensors":
        assert_array_equal(read_all(tmp_path / file), rows, strict=True)


def test_a_saved_sparse_matrix_is_named_as_one(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(ROWS))
    with pytest.raises(ValueError, match=r"scipy\.sparse\.load_npz"):
        gpupca.read(tmp_path)
