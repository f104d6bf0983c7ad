import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpupca
from tests.io.files import ROWS, kept_of, read_all

HEADER, BODY = "a,b,c\n", "1.5,-2.25,3\n4,5.5,6.125\n7.75,8.5,1000\n"
CLEAN = HEADER + BODY
VALUES = [[1.5, -2.25, 3], [4, 5.5, 6.125], [7.75, 8.5, 1000]]


@pytest.fixture
def table(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "t.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "  "),
    "padded": CLEAN.replace(",", " , "),
    "no-break spaces": CLEAN.replace(".5", ".5\xa0"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal comma": HEADER + '"1,5","-2,25",3\n4,"5,5","6,125"\n"7,75","8,5",1000\n',
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "no last newline": CLEAN.strip(),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the data": HEADER + BODY.replace("\n", ",\n"),
    "title": "Survey\n\n" + CLEAN,
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "title with a number": "Survey, 2024\n" + CLEAN,
    "title in quotes": '"Big" survey\n' + CLEAN,
    "comments": "# by: a, b, c, d\n# n = 3\n" + CLEAN,
    "savetxt header": "# " + CLEAN,
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_gives_the_clean_result(table, text):
    assert_array_equal(read_all(table(text)), VALUES)
    assert gpupca.read(table(text)).feature_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text", [BODY, "\ufeff" + BODY, "Survey\n" + BODY, BODY.replace(",", ";").replace(".", ",")]
)
def test_without_a_header_the_first_row_is_data(table, text):
    assert_array_equal(read_all(table(text)), VALUES)
    assert gpupca.read(table(text)).feature_names is None


def test_what_is_skipped_is_told(table):
    dataset = gpupca.read(table("Survey\n" + CLEAN + ",,\n"))
    with pytest.warns(UserWarning, match="ends in rows of empty cells"):
        assert_array_equal(np.concatenate(list(dataset)), VALUES)
    assert dataset.notes == ["skipped above the table: 'Survey'"]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_pandas_default_header_and_index(table, separator):
    frame = pytest.importorskip("pandas").DataFrame(ROWS.astype(float))
    assert_array_equal(read_all(table(frame.to_csv(index=False, sep=separator))), ROWS)
    with pytest.warns(UserWarning, match="row labels 'column_1'"):
        assert_array_equal(read_all(table(frame.to_csv(sep=separator))), ROWS)
    assert_array_equal(read_all(table(frame.to_csv(sep=separator)), keep="column_1"), ROWS)


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n3,4,5\n6,7,9\n",
        "0\n1.5\n2.5\n",
        "2019,2020,2021\n" + BODY,
        "2019,2020,2021\n5,3,8\n1,9,2\n7,7,4\n",
        "3,1,7\n" + BODY,
        "400.5,401.0,401.5\n" + BODY,
    ],
)
def test_a_first_row_that_could_be_either_needs_an_answer(table, text):
    with pytest.raises(ValueError, match="header=True or header=False"):
        gpupca.read(table(text))
    every = np.loadtxt(table(text), delimiter=",", ndmin=2)
    assert_array_equal(read_all(table(text), header=False), every)
    assert_array_equal(read_all(table(text), header=True), every[1:])


REFUSED = {
    "text": (CLEAN + "1,n/a,3\n", "line 5, column 'b' has no value"),
    "empty": (CLEAN + "\n1,,3\n", "line 6, column 'b' has no value"),
    "empty column": (HEADER + "1,2,\n3,4,\n", "column 'c' holds no values"),
    "underscore": (CLEAN + "1,2024_01,3\n", "line 5: column 'b' holds '2024_01'"),
    "short": (CLEAN + "1,2\n", "line 5 .* 3 cells but 2"),
    "long last row": (HEADER + BODY * 80 + "1,2,3,4\n", "line 242 .* 3 cells but 4.*'4'"),
    "short first row": ("1.5,2\n" + BODY, "line 1 has 2 cells"),
    "short header": ("a,b\n" + BODY, "line 1 has 2 cells"),
    "text in the first row": ("1.5,x,2\n" + BODY, "line 1 may be .*'x'"),
    "empty in the first row": ("1.5,,2\n" + BODY, "line 1 may be .*''"),
    "units": (HEADER + "m,kg,s\n" + BODY, "line 2: column 'a' holds 'm'"),
    "units with a gap": (HEADER + ",kg,s\n" + BODY, "line 2: column 'b' holds 'kg'"),
    "title as wide as the table": (
        "Survey, wave two, final\n" + CLEAN,
        "line 2: column 'Survey' holds 'a'",
    ),
    "missing first row": (HEADER + "NA,NA,NA\n" + BODY, "line 2, column 'a' has no value"),
    "text column": ("a,b\n1,x\n2,y\n", "column 'b' holds 'x'.*drop='b'"),
    "bare decimal commas": (CLEAN.replace(".", ","), "decimal comma"),
    "thousands or decimals": ("a;b\n1,234;5\n2,500;6\n", "line 2: column 'a' holds '1,234'"),
    "both marks": ("a;b\n1,5;2\n1.234;3\n", "line 3: column 'a' holds '1.234'"),
    "open quote": (CLEAN + '"1,2,3\n4,5,6\n', "line 5 .*quotes"),
    "late open quote": (HEADER + BODY * 80 + '1,2,"3\n4,5,6\n', "line 242: .*quotes"),
    "repeated name": ("a,a,c\n" + BODY, "several columns named 'a'"),
    "repeated header": (("0,1,2\n" + BODY) * 2, "line 5 repeats the header"),
    "one column of decimal commas": ("a\n1,5\n-2,25\n", "decimal=','"),
    "the same with no header": ("1,5\n0,062\n", "decimal=','"),
    "NaN in one column": ('a\n1.5\n""\n2.5\n', "line 3, column 'a' has no value"),
    "no bytes": ("", "is empty"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_a_fault_is_named_with_its_file_place_and_value(table, text, message):
    with pytest.raises(ValueError, match=rf"t\.csv.*{message}"):
        read_all(table(text))


@pytest.mark.parametrize("label", ["Total", "All", ""])
def test_a_totals_row_is_refused(table, label):
    text = "name,a,b\nx,1,2\ny,3,4\n" + label + ",4,{}\n"
    with pytest.raises(ValueError, match=r"line 4 is the sum"):
        read_all(table(text.format(6)), drop="name")
    assert len(read_all(table(text.format(9)), drop="name")) == 3


def test_kept_text_is_untouched(table):
    path = table('id,text,x,y\n007,"1; 2 3 4, 5\nand 6",1.5,2\n8,7 8 9 10,3,4\n')
    dataset = gpupca.read(path, keep=["id", "text"])
    assert kept_of(dataset, "id") == ["007", "8"]
    assert kept_of(dataset, "text") == ["1; 2 3 4, 5\nand 6", "7 8 9 10"]
    assert_array_equal(np.concatenate(list(dataset)), [[1.5, 2], [3, 4]])


def test_a_header_alone_is_a_table_of_no_rows(table):
    dataset = gpupca.read(table(HEADER))
    assert (dataset.feature_names, list(dataset)) == (["a", "b", "c"], [])


def test_labels_in_a_file_without_a_header(table):
    assert_array_equal(read_all(table("x,1.5,2\ny,3,4\n"), drop="column_1"), [[1.5, 2], [3, 4]])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_until_named(table, encoding):
    path = table(CLEAN.replace("a", "größe"), encoding)
    with pytest.raises(ValueError, match="encoding="):
        gpupca.read(path)
    assert gpupca.read(path, encoding=encoding).feature_names == ["größe", "b", "c"]


def test_stray_quotes_swallow_no_rows(table):
    with pytest.raises(ValueError, match="line 3: a stray quote"):
        read_all(table('word\ta\tb\nx\t1\t2\n"\t3\t4\ny\t5\t6\nz"\t7\t8\n'), keep="word")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("token,a\n the,1.5\nthe,2\n ,3\n", [" the", "the", " "]),
        ('a, token, b\n1.5, "x, y", 2\n3, z, 4\n', ["x, y", "z"]),
    ],
)
def test_a_leading_space_is_text_unless_the_table_is_padded(table, text, tokens):
    assert kept_of(gpupca.read(table(text), keep="token"), "token") == tokens


@pytest.mark.parametrize("separator", [",", "\t", ";", " "])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("row", [0, 1, 30])
def test_a_row_of_nan_from_pandas_is_refused(table, separator, width, header, row):
    frame = pytest.importorskip("pandas").DataFrame(ROWS[:, :width]).add_prefix("x")
    frame.iloc[row] = np.nan
    with pytest.raises(ValueError, match=rf"line {row + 1 + header}, .* has no value"):
        read_all(table(frame.to_csv(index=False, header=header, sep=separator)))


def test_in_one_column_a_blank_line_is_a_missing_value_except_at_the_end(table):
    for text, line in [("a\n1.5\n\n2.5\n", 3), ("a\n\n1.5\n2.5\n", 2), ('a\n1.5\n2.5\n""\n', 4)]:
        with pytest.raises(ValueError, match=f"line {line}, column 'a' has no value"):
            read_all(table(text))
    assert_array_equal(read_all(table("\na\n1.5\n2.5\n\n\n")), [[1.5], [2.5]])


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a;b\n1.234;5\n987;6\n3.100;7\n", 2),
        ("a;b\n1.234;2019\n2.345;2020\n", 2),
        ("a\tb\n1.234\t5\n987\t6\n3.100\t7\n", 2),
        ("a\n987\n-1.234\n3.100\n", 3),
        ("a;b\n" + "987;6\n" * 200 + "1.234;5\n", 202),
    ],
)
def test_points_that_may_group_thousands_are_refused(table, text, line):
    with pytest.raises(ValueError, match=rf"line {line}: column 'a' holds '-?1.234'.*unclear"):
        read_all(table(text))


@pytest.mark.parametrize(
    ("body", "separator"),
    [
        ("1.234,5\n987,6\n3.100,7\n", ","),
        ("1.234;5\n987;6\n0.125;7\n", ";"),
        ("1.234;5.5\n987;6\n3.125;7\n", ";"),
        ("1.234\t5\n9.870\t6\n3.100\t7\n", "\t"),
    ],
)
def test_points_that_are_shown_to_mark_decimals_are_read(table, body, separator):
    path = table(f"a{separator}b\n{body}")
    assert_array_equal(read_all(path), np.loadtxt(path, delimiter=separator, skiprows=1))


def as_text(rows, form="%.17g"):
    lines = [",".join(form % value for value in row) for row in rows]
    return "\n".join([",".join(f"x{i}" for i in range(len(rows[0]))), *lines, ""])


@pytest.mark.parametrize(
    ("rows", "form"),
    [
        (ROWS, "%.17g"),
        (ROWS, "%.2f"),
        (ROWS[:4, :2], "%.6e"),
        (ROWS[:, :1] + 3, "%.4f"),
        (np.arange(1, 10).reshape(3, 3), "%d"),
        (np.c_[ROWS > 0, np.zeros(50)], "%d"),
    ],
)
def test_sums_with_no_label_are_refused(table, rows, form):
    with pytest.raises(ValueError, match=f"line {len(rows) + 2} is the sum"):
        read_all(table(as_text([*rows, rows.sum(axis=0)], form)))


def test_sums_are_refused_beside_a_column_that_is_not_summed(table):
    rows = np.c_[np.arange(51), np.vstack([ROWS, ROWS.sum(axis=0)])]
    with pytest.raises(ValueError, match="line 52 is the sum"):
        read_all(table(as_text(rows)))


SALES = np.random.default_rng(1).uniform(10, 90, (40, 4)).round(2)
SUMS, MEANS = SALES.sum(axis=0), SALES.mean(axis=0)
SUMMARIES = {
    "sums and means in one row": ([], [("Total", [*SUMS[:2], *MEANS[2:]])], 42),
    "total, then mean": ([], [("Total", SUMS), ("Mean", MEANS)], 42),
    "mean, then total": ([], [("Mean", MEANS), ("Total", SUMS)], 43),
    "total at the top": ([("Total", SUMS)], [], 2),
}


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(("above", "below", "line"), SUMMARIES.values(), ids=SUMMARIES)
def test_totals_are_refused_wherever_a_spreadsheet_puts_them(table, above, below, line, labelled):
    rows = [*above, *(("shop", row) for row in SALES), *below]
    lines = [[label if labelled else "x", *(f"{v:.2f}" for v in row)] for label, row in rows]
    with pytest.raises(ValueError, match=f"line {line} is the sum"):
        read_all(table("\n".join(["name,a,b,c,d", *map(",".join, lines)])), drop="name")


def test_a_row_named_total_is_data_if_only_one_of_many_columns_is_a_sum(table):
    rows = np.random.default_rng(0).standard_normal((20, 30))
    rows[-1, 0] = rows[:-1, 0].sum()
    text = "".join(f"total,{line}" for line in as_text(rows).splitlines(keepends=True))
    assert_array_equal(read_all(table(text), drop="total"), rows)


NO_TOTALS = {
    "a ramp": np.outer(np.arange(1, 8), [100, 250]),
    "a design with its centre last": [[100, 20], [100, 60], [300, 20], [300, 60], [200, 40]],
    "zeros": np.zeros((9, 3)),
    "two equal rows": [[1.25, 300], [1.25, 300]],
    "one column that sums by chance": [[1, 2], [3, 4], [5, 6]],
    "centred, then zeros": [*(ROWS - ROWS.mean(axis=0, dtype=float)), np.zeros(6)],
    "sparse, with a repeat": [[0, 0], [512, 730], [0, 0], [0, 0], [512, 730]],
    "two rows of a code": [np.full(6, -9999), *ROWS[:9], np.full(6, -9999)],
    "minute values": ROWS.astype(float) * 1e-30,
    "huge values": np.abs(ROWS.astype(float)) * 4e307,
}


@pytest.mark.parametrize("rows", NO_TOTALS.values(), ids=NO_TOTALS)
def test_a_sound_last_row_is_not_taken_for_sums(table, rows):
    assert_array_equal(read_all(table(as_text(rows))), rows)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ('"a","b","c"', ['"1"', '"2"', '"3"']),
        ('"a","b","c"', ['"7"', '"3"', '"12"']),
        ('"2019","2020","2021"', ['"Mazda RX4"', '"Valiant"', '"Fiat 128"']),
        ("a,b,c", ["1", "2", "3"]),
        ("a,b,c", ["p", "q", "r"]),
    ],
)
def test_r_writes_no_header_cell_for_its_row_names(table, separator, header, labels):
    lines = [header, *map(",".join, zip(labels, BODY.split(), strict=True))]
    path = table("\n".join(lines).replace(",", separator))
    with pytest.warns(UserWarning, match="row labels 'column_1'"):
        assert_array_equal(read_all(path), VALUES)
    dataset = gpupca.read(path, keep="column_1")
    assert dataset.feature_names == header.replace('"', "").split(",")
    assert kept_of(dataset, "column_1") == [label.strip('"') for label in labels]


@pytest.mark.parametrize("title", ["", "Survey,,\n"])
@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize("body", [BODY, "1,2,3\n" + BODY])
@pytest.mark.parametrize(
    ("line", "names"), [("a,,c", ["a", "column_2", "c"]), ("a,b,", ["a", "b", "column_3"])]
)
def test_a_header_may_lack_a_name(table, title, header, body, line, names):
    path = table(f"{title}{line}\n{body}")
    assert gpupca.read(path, header=header).feature_names == names
    assert_array_equal(read_all(path, header=header), np.loadtxt(body.split(), delimiter=","))


def test_a_title_with_gaps_is_no_header_above_one(table):
    assert_array_equal(read_all(table("Survey,,final\n" + CLEAN)), VALUES)
    assert_array_equal(read_all(table("Survey,,final\n0,1,2\n" + BODY)), VALUES)
    path = table("Survey,final\nid,2019,2020\nx,1.5,2\ny,3,4\n")
    assert gpupca.read(path, drop="id").feature_names == ["2019", "2020"]


@pytest.mark.parametrize("names", ["900.25,901.75,904.5", "900.25,901.75", "1.5,2.25,3.5,4.25,9"])
def test_wavelengths_over_labelled_rows_are_not_taken_for_a_row(table, names):
    rows = np.random.default_rng(0).uniform(1, 9, (9, names.count(",") + 1))
    path = table("\n".join([f"sample,{names}", *(f"s,{','.join(map(str, r))}" for r in rows)]))
    with pytest.raises(ValueError, match="header=True or header=False"):
        gpupca.read(path, keep="column_1")
    assert_array_equal(read_all(path, keep="sample"), rows)


@pytest.mark.parametrize("gap", ["", "NA"])
def test_a_column_that_starts_empty_is_data_under_keep_all(table, gap):
    lines = [f"r{n},{n % 7}.5,{gap if n < 150 else n % 5}" for n in range(200)]
    dataset = gpupca.read(table("\n".join(["id,a,b", *lines])), keep="*", skip_missing=True)
    assert (dataset.keep, dataset.feature_names) == (["id"], ["a", "b"])
    expected = [[n % 7 + 0.5, n % 5] for n in range(150, 200)]
    assert_array_equal(np.concatenate(list(dataset)), expected)


def test_true_and_false_are_numbers_unless_they_are_kept(table):
    path = table("a,b,c\n1.5,True,2\n2.5,false,7\n")
    assert_array_equal(read_all(path), [[1.5, 1, 2], [2.5, 0, 7]])
    assert kept_of(gpupca.read(path, keep="*"), "b") == ["True", "false"]
    assert_array_equal(read_all(table("a,w\n1.5,t\n2.5,f\n"), mask="w"), [[1.5]])


@pytest.mark.parametrize(("point", "comma"), [(".", ","), (",", ".")])
def test_decimal_settles_a_mark_that_may_group_thousands(table, point, comma):
    path = table(f"a;b\n1{point}234;2{point}500\n")
    with pytest.raises(ValueError, match=r"decimal='\.' or decimal=','"):
        read_all(path)
    assert_array_equal(read_all(path, decimal=point), [[1.234, 2.5]])
    assert_array_equal(read_all(path, decimal=comma), [[1234, 2500]])


def test_decimal_settles_one_column_of_commas(table):
    assert_array_equal(read_all(table("a\n1,5\n-2,25\n"), decimal=","), [[1.5], [-2.25]])


def test_random_tables_of_small_integers_are_read(table):
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows = rng.integers(0, 10, (rng.integers(3, 12), rng.integers(2, 6)))
        assert_array_equal(read_all(table(as_text(rows))), rows)


def test_an_option_reads_a_row_of_sums_as_data(table):
    rows = [[1, 2], [2, 4], [3, 6]]
    with pytest.raises(ValueError, match=r"line 4 is the sum.*check_totals=False"):
        read_all(table(as_text(rows)))
    assert_array_equal(read_all(table(as_text(rows)), check_totals=False), rows)
