"""Compressed text, and word vectors."""

import bz2
import gzip
import lzma

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all, save

CODECS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
CODECS |= {".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}
WORDS = ["the", ",", '"', "2019", "\xa0", ". . .", "#", "né", "NaN", "a\x85b"] * 5


def packed(path, codec):
    compressed = path.with_name(path.name + codec)
    compressed.write_bytes(CODECS[codec](path.read_bytes()))
    path.unlink()
    return compressed


def save_words(path, first="", ending="\n"):
    pairs = zip(WORDS, ROWS.tolist(), strict=True)
    lines = (" ".join([word, *map(str, row)]) + ending for word, row in pairs)
    path.write_bytes((first + "".join(lines)).encode())
    return path


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_compressed_text_is_read_beside_plain_text(tmp_path, suffix, codec):
    save(tmp_path / f"a{suffix}", ROWS[:20])
    path = packed(save(tmp_path / f"b{suffix}", ROWS[20:]), codec)
    assert_array_equal(read_all(tmp_path), ROWS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="is truncated"):
        read_all(tmp_path)


def test_a_compressed_copy_or_array_is_neither_read_nor_passed_over(tmp_path):
    path = packed(save(tmp_path / "a.csv", ROWS), ".gz")
    save(tmp_path / "a.csv", ROWS)
    with pytest.raises(ValueError, match="beside its uncompressed form"):
        gpupca.read(tmp_path)
    path.rename(tmp_path / "b.npy.gz")
    with pytest.raises(ValueError, match="Only text may be compressed"):
        gpupca.read(tmp_path)


@pytest.mark.parametrize(
    ("name", "first", "ending"),
    [
        ("fasttext.vec", "50 6\n", " \n"),
        ("word2vec.txt", "50 6\r\n", "\r\n"),
        ("glove.txt", "", "\n"),
    ],
)
def test_word_vectors(tmp_path, name, first, ending):
    dataset = gpupca.read(packed(save_words(tmp_path / name, first, ending), ".gz"), keep="word")
    assert_array_equal(np.concatenate(list(dataset)), ROWS)
    assert (kept_of(dataset, "word"), dataset.n_rows) == (WORDS, 50)


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("60 6\n", "50 words, but its first line says 60"),
        ("51 6\nshort 1 2 3\n", "line 2: it is not a word and 6 numbers"),
        ("51 6\nlong 1 2 3 4 5 6 7\n", "line 2: it is not a word and 6 numbers"),
        ("word a b c d e f\n", "may begin with a header"),
    ],
)
def test_damaged_word_vectors(tmp_path, first, message):
    with pytest.raises(ValueError, match=message):
        read_all(save_words(tmp_path / "a.vec", first))


def test_other_text_is_not_taken_for_word_vectors(tmp_path):
    np.savetxt(tmp_path / "table.txt", ROWS)
    with pytest.raises(ValueError, match=r"end its name in \.csv"):
        gpupca.read(tmp_path / "table.txt")
    save(tmp_path / "a.npy", ROWS)
    assert_array_equal(read_all(tmp_path), ROWS)


@pytest.mark.parametrize("header", ["sample\t400\t410\t420", "\t0\t1\t2", "id\t900.5\t902\t907.25"])
def test_a_table_s_header_is_not_read_as_a_word_vector(tmp_path, header):
    rows = np.random.default_rng(0).standard_normal((30, 3)).tolist()
    lines = ["\t".join(map(str, [f"s{index}", *row])) for index, row in enumerate(rows)]
    (path := tmp_path / "table.txt").write_text("\n".join([header, *lines]))
    with pytest.raises(ValueError, match="may begin with a header"):
        gpupca.read(path)
    assert gpupca.read(path, header=False).n_rows == 31
