"""The commands, code and links in the README and the docs."""

import re
import shlex
import shutil

import pytest

from ieam_jax import config as configs
from ieam_jax.cli import parser
from ieam_jax.config.validation import is_weights_file, validate_config
from ieam_jax.runs.preparation import check_new_run
from ieam_jax.weights.initial import create_backbone
from tests.helpers import ROOT, UserData, run_command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(text):
    """Each example's arguments."""
    starts = r"(?:^|`)(?:uv run |srun )?(?:ieam-jax|python -m ieam_jax\.main) ([^`\n]+)"
    lines = re.findall(starts, text.replace("\\\n", " "), re.MULTILINE)
    examples = (shlex.split(line, comments=True) for line in lines)
    return [words for words in examples if any(word.startswith("--") for word in words)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in commands(page.read_text()):
        args = parser.parse_arguments(words)
        if getattr(args, "config", None) not in (None, "mine.py"):
            config = validate_config(configs.load(args.config, args.overrides))
            if args.run.__name__ == "train" and not is_weights_file(config.model.backbone):
                check_new_run(config, create_backbone(config))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], anchor


@pytest.mark.slow
def test_walk_through_and_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    own = UserData(tmp_path, classes=3, images=2, unseen=1)
    own.write(tmp_path / "new_photos", own.seen, 1, seed=50)
    shutil.copytree("new_photos", "directory")
    shutil.copy(next(own.source.rglob("*.jpg")), "photo.jpg")
    (tmp_path / "classes.txt").write_text("a red square\na blue square")
    walk_through = PAGES[0].read_text().split("## Your own images")[1].split("\n## ")[0]
    for words in commands(walk_through):
        assert run_command(*words) == 0
        if words[0] == "attributes":
            own.write_table(tmp_path / "attributes.csv", own.colors)
    rows = [line.split(",") for line in (tmp_path / "labels.csv").read_text().splitlines()[1:]]
    assert [row[1] for row in rows] == own.seen

    assert run_command("export", "--workdir", "runs/mine", "--output", "exported") == 0
    for page in (x for x in PAGES if x.name != "extending.md"):  # test_plugins.py runs those.
        for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            if "hosts.join" not in example:  # That one would look for a cluster.
                exec(example, {})
    assert f"\n{own.seen[0]}\n" in capsys.readouterr().out
