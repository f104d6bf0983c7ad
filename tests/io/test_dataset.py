import io
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, SUFFIXES, kept_of, read_all, save, save_arrow, save_parquet


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_gives_its_rows_in_bounded_batches_twice(tmp_path, suffix):
    dataset = gpupca.read(save(tmp_path / f"a [1]{suffix}", ROWS))
    assert not any(hasattr(dataset, name) for name in ("__next__", "shape", "__array__"))
    for _ in range(2):
        batches = list(dataset)
        assert max(batch.size for batch in batches) <= 64
        assert_array_equal(np.concatenate(batches), ROWS)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_placed(tmp_path, suffix, bad):
    rows = ROWS.copy()
    rows[37, 2] = bad
    with pytest.raises(
        ValueError, match=rf"bad\{suffix}, (row 37 .*column 2|line 38, column (2|'column_3'))"
    ):
        read_all([save(tmp_path / "good.npy", ROWS), save(tmp_path / f"bad{suffix}", rows)])


@pytest.mark.parametrize("suffix", [*SUFFIXES[:5], ".arrow", ".fbin"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused_on_opening(tmp_path, suffix, share):
    path = save(tmp_path / f"cut{suffix}", ROWS)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"cut\{suffix} is truncated"):
        gpupca.read(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_damaged_byte_is_harmless_to_the_reader_or_names_the_file(tmp_path, suffix):
    path = save(tmp_path / f"hurt{suffix}", ROWS)
    whole, rng, messages = path.read_bytes(), np.random.default_rng(0), []
    for place in rng.integers(-300, 150, 60):
        damaged = bytearray(whole)
        damaged[place] ^= 0x80
        path.write_bytes(damaged)
        try:
            read_all(path)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if path.name not in message] == []


def test_a_folder_is_read_in_natural_order_and_tells_what_it_passes_over(tmp_path):
    for number in range(12):
        save(tmp_path / f"part{number}.npy", ROWS[number : number + 1])
    save(tmp_path / "part12.npy", ROWS[:0])
    (tmp_path / "README.md").write_text("about")
    (tmp_path / "._part1.npy").write_text("resource fork")
    assert_array_equal(read_all(tmp_path), ROWS[:12])
    assert gpupca.read(tmp_path).notes == [f"not read in {tmp_path}: 'README.md'"]


def test_names_that_begin_with_an_underscore_are_passed_over_as_arrow_does(tmp_path):
    arrow = pytest.importorskip("pyarrow.dataset")
    for name in ("part-0", "_tmp-part-0", ".part-0"):
        save(tmp_path / f"{name}.parquet", ROWS)
    assert gpupca.read(tmp_path).n_rows == arrow.dataset(tmp_path).count_rows() == len(ROWS)
    assert "'_tmp-part-0.parquet'" in gpupca.read(tmp_path).notes[0]
    assert_array_equal(read_all(tmp_path / "_tmp-part-0.parquet"), ROWS)


@pytest.mark.parametrize(
    "again", ["in", "in/a.npy", "in/../in/b.npy", "{}/in/a.npy", "soft.npy", "hard.npy", "alias"]
)
def test_a_file_that_several_paths_lead_to_is_read_once(tmp_path, monkeypatch, again):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    save(tmp_path / "in/a.npy", ROWS[:9])
    save(tmp_path / "in/b.npy", ROWS[9:])
    os.symlink("in/a.npy", "soft.npy")
    os.link("in/a.npy", "hard.npy")
    os.symlink("in", "alias")
    paths = ["in", again.format(tmp_path)]
    assert_array_equal(read_all(paths), ROWS)


def test_a_link_inside_a_folder_is_no_more_rows_but_a_copy_is(tmp_path):
    save(tmp_path / "a.npy", ROWS)
    save(tmp_path / "copy.npy", ROWS)
    os.symlink("a.npy", tmp_path / "latest.npy")
    assert_array_equal(read_all(tmp_path), np.r_[ROWS, ROWS])


def test_named_files_keep_their_order(tmp_path):
    paths = [save(tmp_path / "s10.npy", ROWS[:9]), save(tmp_path / "s2.npy", ROWS[9:])]
    assert_array_equal(read_all(paths), ROWS)


def test_a_shard_of_another_width_is_named(tmp_path):
    save(tmp_path / "a.npy", ROWS)
    save(tmp_path / "b.npy", ROWS[:, :5])
    with pytest.raises(ValueError, match=r"b.npy has 5 columns, where .*a.npy has 6"):
        gpupca.read(tmp_path)


def test_tables_are_matched_by_column_name(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n4,3\n")
    assert_array_equal(read_all(tmp_path), [[1, 2], [3, 4]])
    (tmp_path / "3.csv").write_text("a,c\n5,6\n")
    with pytest.raises(ValueError, match=r"1.csv lacks the columns 'c'"):
        gpupca.read(tmp_path)


def test_a_sample_spans_the_files_repeats_and_keeps_its_labels(tmp_path):
    ids = np.arange(1000)
    for part in range(4):
        own = ids[250 * part : 250 * (part + 1)]
        np.savez(tmp_path / f"{part}.npz", x=np.c_[own, own], id=own)
    dataset = gpupca.read(tmp_path, keep="id")
    drawn = np.concatenate(list(dataset.sample(200)))[:, 0]
    assert len(set(drawn)) == len(drawn) == 200
    assert np.bincount(drawn // 250, minlength=4).min() > 30
    assert kept_of(dataset.sample(200), "id") == drawn.tolist()
    assert kept_of(dataset.sample(200, seed=1), "id") != drawn.tolist()
    assert kept_of(dataset.sample(5000), "id") == ids.tolist()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.npy", {"column": "x"}, "nothing named 'x'"),
        ("a.npy", {"keep": "x", "drop": "x"}, "named twice"),
        ("a.npy", {"input_dtype": "bfloat16"}, "holds float32"),
        ("a.npy", {"input_dtype": "float7"}, "Use one of"),
        ("a.npy", {"encoding": "klingon"}, "no encoding"),
        ("a.xlsx", {}, "must end in"),
        ("empty", {}, "holds no .npy"),
    ],
)
def test_bad_requests(tmp_path, name, options, message):
    save(tmp_path / "a.npy", ROWS)
    (tmp_path / "a.xlsx").touch()
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match=message):
        gpupca.read(tmp_path / name, **options)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "a.pt").touch()
    with pytest.raises(ImportError, match=r'pip install "\.\[torch\]"'):
        gpupca.read(tmp_path)


GROWTH = """
import sys, psutil, gpupca, gpupca.io.shard
gpupca.io.shard.BATCH_VALUES = 2**16
list(gpupca.read(sys.argv[2]))  # This loads the libraries.
process = psutil.Process()
before = process.memory_info().rss
print(max(process.memory_info().rss for _ in gpupca.read(sys.argv[1])) - before)
"""


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".pt", ".parquet", ".arrow"])
def test_resident_memory_stays_far_below_the_size_of_the_file(tmp_path, suffix):
    rows = np.random.default_rng(0).random((100_000, 256), np.float32)
    path = tmp_path / f"big{suffix}"
    if suffix in (".parquet", ".arrow"):  # All the rows are in one row group or record batch.
        table = pa.table({"emb": pa.FixedSizeListArray.from_arrays(rows.ravel(), 256)})
        pq.write_table(table, path) if suffix == ".parquet" else save_arrow(path, table)
    else:
        save(path, rows)
    small = save(tmp_path / f"small{suffix}", ROWS)
    growth = int(subprocess.check_output([sys.executable, "-c", GROWTH, path, small]))
    path.unlink()
    assert growth < rows.nbytes / 3


def save_times(path, times):
    """Save a table that has a column of integers beside a column of floats."""
    if path.suffix == ".parquet":
        return save_parquet(path, x=ROWS[:, 0], t=times)
    path.write_text("x,t\n" + "".join(f"{x},{t}\n" for x, t in zip(ROWS[:, 0], times, strict=True)))
    return path


EPOCH = 1_700_000_000_000_000_000


@pytest.mark.parametrize("name", ["a.parquet", "by_column.parquet", "a.csv"])
@pytest.mark.parametrize(("first", "step"), [(EPOCH, 20), (EPOCH, 1), (-EPOCH, 20)])
def test_integers_that_float64_would_blur_are_refused(tmp_path, monkeypatch, name, first, step):
    if name == "by_column.parquet":
        monkeypatch.setattr("gpupca.io.arrow_files._MAX_OPEN_COLUMNS", 1)
        monkeypatch.setattr("gpupca.io.arrow_files._MAX_GROUP_BYTES", 0)
    path = save_times(tmp_path / name, first + step * np.arange(50))
    with pytest.raises(ValueError, match=f"{name}, column 't' .* {first} to {first + 49 * step},"):
        read_all(path)
    assert read_all(path, keep="t").shape == (50, 1)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize(
    "times",
    [
        EPOCH + np.arange(50) + 61 * 10**9 * (np.arange(50) == 49),
        np.full(50, EPOCH + 1),
        np.r_[EPOCH + np.arange(49), 0],
        EPOCH + 256.0 * np.arange(50),
    ],
    ids=["a minute by the last row", "constant", "with a zero", "floats"],
)
def test_large_numbers_that_float64_resolves_are_read(tmp_path, name, times):
    assert_array_equal(read_all(save_times(tmp_path / name, times))[:, 1], times.astype(float))


@pytest.mark.parametrize(
    ("where", "progress", "is_shown"),
    [
        ("terminal", None, True),
        ("notebook", None, True),
        ("pipe", None, False),
        ("pipe", True, True),
        ("terminal", False, False),
    ],
)
def test_a_long_pass_shows_a_bar(tmp_path, monkeypatch, where, progress, is_shown):
    monkeypatch.setattr("gpupca.io.dataset._BAR_DELAY", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: where == "terminal"
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if where == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert_array_equal(read_all(save(tmp_path / "a.npy", ROWS), progress=progress), ROWS)
    assert ("/50" in screen.getvalue()) == is_shown
