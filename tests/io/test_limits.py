"""A header that is too large or too deep is refused before it is parsed."""

import json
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
@pytest.mark.parametrize(
    ("header", "padding", "message"),
    [
        ("{}", 90_000_000, "90,000,002 bytes of header, over the limit of 67,108,864"),
        ('{"t":{"shape":[' + "0," * 2**20 + "0]}}", 0, "commas .* limit of 1,048,576"),
        ('{"t\\\\":' + "[" * 5000 + "]" * 5000 + "}", 0, "5,001 levels .* limit of 32"),
    ],
    ids=["long", "many items", "deep"],
)
def test_a_safetensors_header(tmp_path, open_file, header, padding, message):
    path = write_header(tmp_path / "a.safetensors", header, padding)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"a\.safetensors has .*{message}"):
            open_file(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("description", "message"),
    [("[" * 5000 + "]" * 5000, "limit of 32"), ("[" + "0," * 2**22 + "0]", "limit of 4,194,304")],
    ids=["deep", "many items"],
)
def test_a_model_s_description(tmp_path, description, message):
    metadata = {"format": "gpupca", "version": "1", "description": description}
    with pytest.raises(ValueError, match=message):
        gpupca.load(write_header(tmp_path / "a", json.dumps({"__metadata__": metadata})))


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
    with pytest.raises(ValueError, match="bytes of directory, over the limit of 8,388,608"):
        gpupca.read(tmp_path)


def test_a_torch_file_s_pickle_has_room_in_proportion_to_its_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"x": torch.tensor(ROWS), "text": "a" * 2**24 + "b" * 2**20}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="bytes outside its tensors, over the limit"):
        gpupca.read(tmp_path)
    torch.save({"x": torch.ones(512, 512), "text": "a" * 2**24 + "b" * 2**20}, tmp_path / "a.pt")
    assert gpupca.read(tmp_path).n_rows == 512


def test_nested_dicts_in_a_torch_file(tmp_path):
    torch = pytest.importorskip("torch")
    nested, shared = torch.tensor(ROWS), {}
    for _ in range(32):
        nested, shared = {"a": nested}, dict.fromkeys("abcd", shared)
    torch.save(nested, tmp_path / "a.pt")
    assert_array_equal(read_all(tmp_path), ROWS)
    for saved, message in [({"a": nested}, "limit of 32"), (shared, "limit of 1,048,576")]:
        torch.save(saved, tmp_path / "a.pt")
        with pytest.raises(ValueError, match=message):
            gpupca.read(tmp_path)
