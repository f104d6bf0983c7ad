"""A header that is too large is refused before it is parsed."""

import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, read_all


def write_header(path, header, padding=0):
    """Write a safetensors header, which ends in `padding` bytes that take no room on disk."""
    with path.open("wb") as file:
        file.write((len(header) + padding).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + padding)
    return path


def npy_bytes(header):
    return b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header


@pytest.mark.parametrize("open_file", [gpupca.load, gpupca.read])
def test_a_safetensors_header(tmp_path, open_file):
    path = write_header(tmp_path / "a.safetensors", "{}", 90_000_000)
    message = "90,000,002 bytes, over the limit of 67,108,864"
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"a\.safetensors has .*{message}"):
            open_file(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("header", "message"),
    [(b" " * 10**6, "limit of 10,000"), (b"-" * 9000 + b"1", "nested too deeply")],
    ids=["long", "deep"],
)
def test_a_numpy_header(tmp_path, header, message):
    (tmp_path / "a.npy").write_bytes(npy_bytes(header))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_bytes(header))
    for name in "a.npy", "a.npz":
        with pytest.raises(ValueError, match=message):
            gpupca.read(tmp_path / name)


def test_an_archive_s_directory(tmp_path):
    np.savez(tmp_path / "a.npz", **{f"{index:060000}": ROWS for index in range(150)})
    with pytest.raises(ValueError, match="bytes, over the limit of 8,388,608"):
        gpupca.read(tmp_path)


def test_a_torch_file_s_pickle_has_room_in_proportion_to_its_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"x": torch.tensor(ROWS), "text": "a" * 2**24 + "b" * 2**20}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="bytes, over the limit"):
        gpupca.read(tmp_path)
    torch.save({"x": torch.ones(512, 512), "text": "a" * 2**24 + "b" * 2**20}, tmp_path / "a.pt")
    assert gpupca.read(tmp_path).n_rows == 512


@pytest.mark.parametrize("open_file", [gpupca.load, gpupca.read])
def test_a_deep_safetensors_header_is_damage(tmp_path, open_file):
    with pytest.raises(ValueError, match="damaged"):
        open_file(write_header(tmp_path / "a.safetensors", '{"t":' + "[" * 5000 + "]" * 5000 + "}"))


def test_a_dict_with_many_paths_to_it_is_visited_once(tmp_path):
    torch, shared = pytest.importorskip("torch"), {}
    for _ in range(32):
        shared = dict.fromkeys("abcd", shared)
    torch.save({"x": torch.tensor(ROWS), "shared": shared}, tmp_path / "a.pt")
    assert_array_equal(read_all(tmp_path), ROWS)
