import pytest

from ieam_jax.data.class_names import read_class_names
from ieam_jax.errors import UserError
from ieam_jax.names.prompts import list_texts

DESCRIBED = {"red fox": "small, with a bushy tail", "zebra": ""}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.txt",
            "\ufefftench, Tinca tinca\r\n\r\n red fox \r\n",
            ["tench, Tinca tinca", "red fox"],
        ),
        ("a.txt", '"Old" fox\nzebra', ['"Old" fox', "zebra"]),
        ("a.csv", "Name\nred fox\nsnowy owl", ["red fox", "snowy owl"]),
        ("a.csv", "0,red fox\n1,zebra", ["red fox", "zebra"]),
        ("a.txt", "red fox\tsmall, with a bushy tail\nzebra", DESCRIBED),
        ("a.csv", 'red fox,"small, with a bushy tail"\nzebra,', DESCRIBED),
        (
            "a.CSV",
            "Zoo;;\nid;Description;Class\n1;small, with a bushy tail;red fox\n2;;zebra",
            DESCRIBED,
        ),
    ],
)
def test_file_as_people_save_it(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_names(tmp_path / name) == read_class_names(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fox", "has 1 class"),
        ("Red_Fox\nred fox", "more than one entry for Red_Fox and red fox"),
        ("a,b,c\nd,e,f", "Title one `name`"),
        ("name,description\nfox,red\n,striped", "Row 3 .* no class name"),
    ],
)
def test_invalid_file_is_named(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_names(tmp_path / "a.csv")


def test_texts_drop_only_a_numbering_that_all_names_have():
    numbered = {"1 001.Sooty_Tern": "black above", "2 002.Fox": ""}
    assert list_texts(numbered, ["a {}."]) == ["a Sooty Tern, black above.", "a Fox."]
    assert list_texts({"7 Up": "", "cola": ""}, ["{}"]) == ["7 Up", "cola"]
    assert list_texts({"2 cents": "", "5 cents": ""}, ["{}"]) == ["2 cents", "5 cents"]
    with pytest.raises(UserError, match="list of prompts"):
        list_texts(numbered, ["a photo"])
