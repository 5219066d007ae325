import logging
import unicodedata

import hypothesis
import hypothesis.strategies as st
import numpy as np
import openpyxl
import pytest

from ieam_jax.data import attributes
from ieam_jax.data.names import normalize_name
from ieam_jax.errors import UserError
from ieam_jax.utils.console import logger

NAMES, COLUMNS = ["snow owl", "NA", "007", "Möwe"], ["flies", "size"]
VALUES = [[1, 0.5], [0, 12], [1, -3], [0, 1.25]]
CLEAN = "class,flies,size\nsnow owl,1,0.5\nNA,0,12\n007,1,-3\nMöwe,0,1.25\n"
SPACED = CLEAN.replace("snow owl", '"snow owl"').replace(",", "   ")
TRAITS = "name,coat,width\nox,Plain,30\nowl,spotted,NA\ncat,plain.,36\nelk,?,39\n"


@pytest.fixture
def read_text(tmp_path):
    def read(text, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return attributes.read_table(path, **options)

    return read


@pytest.fixture
def log(caplog):
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "," * 16000 + "\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",1,", ",Yes,").replace(",0,", ",FALSE,"),
        CLEAN.replace(",1,", ",100%,").replace(",0,", ",0 %,"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.removeprefix("class"),
        CLEAN + "Total:,2,10.75",
        CLEAN + "Sum,2,10.75\nAverage,0.5,2.7\nMax,,12\nSD,0.58,6.48\ncount,4,4",
        CLEAN.replace("size\n", "size\nMean,50%,2.69\n"),
        "My birds\n\n" + CLEAN,
        "My birds,,\n,,\n" + CLEAN,
        "Birds, by me\n" + CLEAN,
        "Birds; 2024\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n".join(f",{line}" for line in CLEAN.splitlines()),
        "\n".join(f"{n or ''},{line}" for n, line in enumerate(CLEAN.splitlines())),
        "\n".join(f"{n or 'ID'},{line}" for n, line in enumerate(CLEAN.splitlines())),
        "\n".join(f"{line},{n or 'No.'}" for n, line in enumerate(CLEAN.splitlines())),
        "\n".join(",".join(f'"{x}"' for x in line.split(",")) for line in CLEAN.splitlines()),
        SPACED,
        SPACED.replace(".", ","),
        SPACED.replace("   ", "\N{NO-BREAK SPACE}"),
        SPACED.removeprefix("class"),
        "The birds of my garden\n" + SPACED,
    ],
    ids=lambda text: text[:30],
)
def test_format_variants_give_the_clean_table(read_text, text):
    table = read_text(text)
    assert (table.class_names, table.attribute_names) == (NAMES, COLUMNS)
    assert table.values.tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Snow_Owl,3,4", "more than one row for snow owl and Snow_Owl"),
        (CLEAN.replace("size", "Flies"), "more than one column for flies and Flies"),
        (CLEAN.replace("12", "big"), "row 3: 'size' of NA is 'big'"),
        (CLEAN.replace("12", "inf"), "'size' of NA is 'inf'"),
        (CLEAN.replace("12", "12%"), "'0.5'. Other cells of the column are percentages"),
        (CLEAN.replace(",0,", ",,"), "'flies' of NA is empty.* no or a missing value"),
        (CLEAN.replace("0,12", "12"), "Row 3 .* has 2 field"),
        (CLEAN.replace("size", ""), "Column 3 has no name"),
        (CLEAN + "crow,0,12.0", "same attributes: NA and crow"),
        (CLEAN + ",4,4", "Row 6 .* no class name"),
        (CLEAN + "Measured in May", "Row 6 .* is empty after 'Measured in May'"),
        (CLEAN + "Average,0.9,7", "Row 6 .* is not the average"),
        (CLEAN.partition("\n")[2], "Add a header"),
        ("ox,plain,3\nowl,spotted,4\ncat,plain,5", "Add a header"),
        (CLEAN.replace("12", '"1,200"'), "could be a fraction or thousands"),
        (SPACED.replace('"', ""), "Row 2 .* in double quotes"),
        ("class,a\nx,5 cm\ny,7 cm", "'5 cm'. Write a number without a unit"),
        ("class,a\nx,yes\ny,no\nz,yse", "'a' of z is 'yse'"),
        ("class;a\nx;0,5\ny;1.200", "'1.200' in row 3"),
        ("class;a\nx;500\ny;5.400", "'5.400' in row 3"),
        ("a,bird\n1,emu\n1,owl", "If 'bird' names the classes"),
        ("class,id\nox,1\nowl,2", "has no attributes"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("", "needs a header"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_table_names_the_cause(read_text, text, message):
    with pytest.raises(UserError, match=message):
        read_text(text)


def test_categories_are_one_hot_and_missing_values_are_means(read_text, log):
    table = read_text(TRAITS)
    assert table.attribute_names == ["coat=plain", "coat=spotted", "width"]
    assert table.values.tolist() == [[1, 0, 30], [0, 1, 35], [1, 0, 36], [2 / 3, 1 / 3, 39]]
    assert "coat: one-hot categories (plain, spotted); 1 missing" in log.text


def test_first_class_of_a_text_table_is_not_the_header(read_text):
    table = read_text(",coat,facing\nox,plain,N\nowl,spotted,S\ncat,plain,S")
    assert table.class_names == ["ox", "owl", "cat"]
    assert table.attribute_names == ["coat=plain", "coat=spotted", "facing=n", "facing=s"]


def test_free_text_is_not_an_attribute(read_text, log):
    rows = [f"c{n},Avis {'x' * n},{'rare' * (n < 2)},{n}" for n in range(10)]
    assert read_text("\n".join(["class,latin,notes,size", *rows])).attribute_names == ["size"]
    assert "latin, notes: identifier" in log.text


def test_known_classes_identify_the_class_column(read_text):
    text = "coat,serial,animal,legs\nplain,11,ox,4\nspotted,NA,owl,2\nplain,NA,emu,2"
    table = read_text(text, known_classes=["Owl", "ox"])
    assert table.class_names == ["ox", "owl", "emu"]
    assert table.attribute_names == ["coat=plain", "coat=spotted", "legs"]
    with pytest.raises(UserError, match="Transpose"):
        read_text("trait,ox,owl\nlegs,4,2\nwings,0,2", known_classes=["owl", "ox"])
    with pytest.raises(UserError, match="Add a header"):
        read_text("ox,plain\nowl,spotted\ncat,striped", known_classes=["owl", "ox"])


def test_class_may_be_named_like_a_summary(read_text):
    text = "class,spots\ngood,0\npoor,4\naverage,2"
    assert len(read_text(text, known_classes=["average"]).class_names) == 3
    assert len(read_text("class,spots\naverage,1\ngood,0\npoor,4").class_names) == 3


def test_reader_version_1_keeps_identifiers_and_averages(read_text):
    table = read_text("class,id,a\nox,1,0\nowl,2,1\nAverage,1.5,0.5", reader_version=1)
    assert (table.class_names, table.attribute_names) == (["ox", "owl", "Average"], ["id", "a"])
    assert table.values.tolist() == [[1, 0], [2, 1], [1.5, 0.5]]
    assert read_text(CLEAN + "Total,2,10.75", reader_version=1).class_names == NAMES
    assert read_text(CLEAN + "Total,2,99", reader_version=1).class_names == [*NAMES, "Total"]


def test_maximum_attribute_count_is_read_and_logged_briefly(read_text, log):
    values = np.random.default_rng(0).normal(size=(2, attributes.MAX_ATTRIBUTES))
    rows = [["class", *range(values.shape[1])], ["a", *values[0]], ["b", *values[1]]]
    table = read_text("\n".join(",".join(map(str, row)) for row in rows))
    np.testing.assert_array_equal(table.values, values)
    assert len(log.text) < 500


def test_normalize_name_ignores_case_and_unicode_form():
    decomposed = unicodedata.normalize("NFD", "GROSSE_MÖWE")
    assert normalize_name(decomposed) == normalize_name("große Möwe")
    assert normalize_name("Mowe") != normalize_name("Möwe")


def test_get_columns_matches_by_name(read_text):
    table = read_text(CLEAN)
    np.testing.assert_array_equal(table.get_columns(["Size", "flies"]), np.fliplr(VALUES))
    with pytest.raises(UserError, match=r"lacks the columns swims, and has unknown columns flies"):
        table.get_columns(["size", "swims"])


def test_get_columns_applies_the_model_types(read_text, log):
    names = read_text(TRAITS).attribute_names
    assert read_text("name,coat,width\nbee,striped,1").get_columns(names).tolist() == [[0, 0, 1]]
    assert "never seen striped for 'coat'" in log.text
    for row, message in [
        ("bee,plain,wide", "expects numbers for 'width'"),
        ("bee,3,1", "expects categories for 'coat'"),
        ("bee,plain,NA", "no value for 'width' of bee"),
    ]:
        with pytest.raises(UserError, match=message):
            read_text(f"name,coat,width\n{row}").get_columns(names)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from(["N", "South", "a=b", "NA"]), st.sampled_from(["2%", "7%", "?"])),
        max_size=6,
    )
)
def test_single_row_is_encoded_as_in_training(tmp_path_factory, cells):
    cells = [("West", "1%"), *cells]
    lines = [f"c{n},{facing},{cover},{n}" for n, (facing, cover) in enumerate(cells)]
    path = tmp_path_factory.mktemp("table") / "table.csv"

    def read_lines(lines):
        path.write_text("\n".join(["class,facing,cover,size", *lines]))
        return attributes.read_table(path)

    model = read_lines(lines)
    for line, expected in zip(lines, model.values, strict=True):
        actual = read_lines([line]).get_columns(model.attribute_names, model.values.mean(axis=0))
        np.testing.assert_allclose(actual, [expected])


def test_get_rows_ignores_number_prefixes_and_punctuation(read_text):
    table = read_text("class,a\nBlack-footed Albatross,1\n7 giant panda,2\n1.ox,3\n2.ox,4")
    rows = table.get_rows(["giant+panda", "2.ox", "001.Black_footed_Albatross"])
    assert rows.tolist() == [[2], [4], [1]]
    with pytest.raises(UserError, match="no row for the classes emu"):
        table.get_rows(["giant+panda", "emu"])
    for names in (["ox"], ["1.giant_panda", "2.giant_panda"]):
        with pytest.raises(UserError, match="one to one"):
            table.get_rows(names)


@pytest.mark.parametrize("extension", ["csv", "tsv", "xlsx"])
def test_blank_table_escapes_formulas_and_preserves_names(tmp_path, extension):
    names, path = ["=1+1", "a, b", "猫", "007"], tmp_path / f"blank.{extension}"
    attributes.write_blank_table(names, path)
    with pytest.raises(UserError, match="is empty"):
        attributes.read_table(path)
    with pytest.raises(UserError, match="exists"):
        attributes.write_blank_table(names, path)
    if extension == "xlsx":
        workbook = openpyxl.load_workbook(path)
        assert workbook.active["A2"].data_type == "s"
        for row, column in np.ndindex(4, 10):
            workbook.active.cell(row + 2, column + 2, row)
        workbook.save(path)
    else:
        delimiter = "," if extension == "csv" else "\t"
        header, *lines = path.read_text().splitlines()
        assert lines[0].startswith("'=")
        filled = [x.rstrip(delimiter) + f"{delimiter}{n}" * 10 for n, x in enumerate(lines)]
        path.write_text("\n".join([header, *filled]))
    assert attributes.read_table(path).class_names == names
