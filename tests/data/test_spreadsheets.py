import random
import re
import struct
import zipfile

import openpyxl
import pytest

from ieam_jax.data.attributes import read_table
from ieam_jax.data.spreadsheets import read_rows
from ieam_jax.errors import UserError

ROWS = [["Title"], [], ["class", "size"], ["ox", 0.5], [7, 12]]


def write_xlsx(path, rows, edit_fn=lambda workbook: None):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    edit_fn(workbook)
    workbook.save(path)


def write_ods(path, rows):
    def format_cell(x):
        if isinstance(x, str):
            return f'<table:table-cell office:value-type="string" office:string-value="{x}"/>'
        return f'<table:table-cell office:value-type="float" office:value="{x}"/>'

    cells = ("".join(map(format_cell, row)) or "<table:table-cell/>" for row in rows)
    body = "".join(f"<table:table-row>{x}</table:table-row>" for x in cells)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="a">{body}</table:table>')


def write_xls(path, rows):
    """BIFF8 records in a compound file of one allocation table, one directory and one stream."""

    def pack_record(code, data=b""):
        return struct.pack("<HH", code, len(data)) + data

    def pack_start(kind):
        return pack_record(0x809, struct.pack("<HH12x", 0x600, kind))

    def pack_entry(name, kind, child, sector, size):
        encoded = f"{name}\0".encode("utf-16-le")
        fields = encoded, len(encoded), kind, 1, -1, -1, child, sector, size
        return struct.pack("<64sHBB3i36xiQ", *fields)

    sheet = pack_record(0x85, struct.pack("<IHBB", 37, 0, 1, 0) + b"a")  # At byte offset 37.
    stream = pack_start(5) + sheet + pack_record(0xA) + pack_start(0x10)
    for row, cells in enumerate(rows):
        for column, x in enumerate(cells):
            address = struct.pack("<3H", row, column, 0)
            if isinstance(x, str):
                stream += pack_record(0x204, address + struct.pack("<HB", len(x), 0) + x.encode())
            else:
                stream += pack_record(0x203, address + struct.pack("<d", x))
    stream = (stream + pack_record(0xA)).ljust(4096, b"\0")
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack(
        "<16x5H6x10i", 0x3E, 3, 0xFFFE, 9, 6, 0, 1, 1, 0, 4096, -2, 0, -2, 0, 0
    )
    allocation = struct.pack("<10i", -3, -2, *range(3, 10), -2)
    directory = pack_entry("Root Entry", 5, 1, -2, 0) + pack_entry("Workbook", 2, -1, 2, 4096)
    sectors = (
        header.ljust(512, b"\xff"),
        allocation.ljust(512, b"\xff"),
        directory.ljust(512, b"\0"),
    )
    path.write_bytes(b"".join(sectors) + stream)


WRITERS = {"XLSX": write_xlsx, "ods": write_ods, "xls": write_xls}


@pytest.mark.parametrize("extension", WRITERS)
def test_workbook_formats_give_the_same_rows(tmp_path, extension):
    WRITERS[extension](path := tmp_path / f"table.{extension}", ROWS)
    expected = [(1, ["Title", ""]), (3, ["class", "size"]), (4, ["ox", "0.5"]), (5, ["7", "12"])]
    assert read_rows(path) == expected
    assert read_table(path).class_names == ["ox", "7"]


@pytest.mark.parametrize("extension", WRITERS)
def test_truncated_workbook_is_a_user_error(tmp_path, extension):
    WRITERS[extension](path := tmp_path / f"table.{extension}", ROWS)
    content = path.read_bytes()
    for size in [0, *random.Random(0).sample(range(min(len(content), 1000)), 10)]:
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match="is damaged"):
            read_rows(path)


def test_hidden_and_empty_sheets_are_skipped(tmp_path):
    def prepend_sheets(workbook):
        hidden = workbook.create_sheet("old", 0)
        hidden.append(["class", "size"])
        hidden.append(["dodo", 1])
        hidden.sheet_state = "hidden"
        workbook.create_sheet("empty", 0)

    write_xlsx(path := tmp_path / "table.xlsx", ROWS, prepend_sheets)
    assert read_table(path).class_names == ["ox", "7"]
    assert read_table(path, reader_version=1).class_names == ["dodo"]


def test_stale_dimension_drops_no_row(tmp_path):
    write_xlsx(tmp_path / "source.xlsx", ROWS)
    path = tmp_path / "table.xlsx"
    with zipfile.ZipFile(tmp_path / "source.xlsx") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(
                name, re.sub(rb'(dimension ref=)"\S+"', rb'\1"A1:B4"', source.read(name))
            )
    assert read_table(path).class_names == ["ox", "7"]


def test_merged_cell_applies_to_each_row(tmp_path):
    rows = [["class", "legs", "flies"], ["owl", 2, True], ["emu", None, False], ["ox", 4, False]]
    write_xlsx(path := tmp_path / "table.xlsx", rows, lambda x: x.active.merge_cells("B2:B3"))
    assert read_table(path).values.tolist() == [[2, 1], [2, 0], [4, 0]]


def test_formula_error_is_not_a_missing_value(tmp_path):
    write_xlsx(path := tmp_path / "table.xlsx", [*ROWS, ["emu", "#DIV/0!"]])
    with pytest.raises(UserError, match="'size' of emu is '#DIV/0!'"):
        read_table(path)


def test_read_rows_has_no_attribute_limits(tmp_path):
    (path := tmp_path / "manifest.csv").write_text("a b.jpg,ox\n" * 50_000)
    assert read_rows(path)[-1] == (50_000, ["a b.jpg", "ox"])
