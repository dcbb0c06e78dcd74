"""The manual's examples run, and it names every option."""

import inspect
import re
import runpy
import shlex
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
from click.testing import CliRunner

import hfx
from hfx import episodes
from hfx.cli import main
from tests.support.checks import numbered

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


def examples(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, s3, hub):
    monkeypatch.chdir(tmp_path)
    names = {"dataset": numbered(0, 3)}
    numbered(0, 3).save_to_disk("old_folder")
    for language, code in examples(page):
        if "from torch" in code and not find_spec("torch"):  # Too large for the test extra.
            continue
        if "import Json" in code and not hasattr(datasets, "Json"):
            continue
        code = code.replace("my-bucket", s3.bucket)
        if language == "python":
            exec(code, names)
            continue
        for line in re.findall(r"^\$ hfx (.*)", code, re.M):
            result = CliRunner().invoke(
                main, shlex.split(line, comments=True), catch_exceptions=False
            )
            assert result.exit_code == 0, result.output


def test_the_first_example(capsys):
    runpy.run_path(str(ROOT / "docs/example.py"))
    assert "num_rows: 800" in capsys.readouterr().out


def test_every_argument_flag_and_attribute_is_documented(out):
    for function in filter(inspect.isfunction, (getattr(hfx, name) for name in hfx.__all__)):
        for name in inspect.signature(function).parameters:
            assert re.search(rf"`{name}`|hfx\.{function.__name__}\([^)]*\b{name}\b", REFERENCE), (
                name
            )
    for name, command in main.commands.items():
        assert f"`hfx {name} " in REFERENCE
        for flag in (flag for each in command.params for flag in each.opts if flag.startswith("-")):
            assert f"`{flag}`" in REFERENCE
    summary = hfx.save(numbered(0, 1), out).to_dict()
    assert all(f"`{name}`" in REFERENCE for name in (*summary, *summary["splits"]["train"]))
    page = (ROOT / "docs/episodes.md").read_text("utf-8")
    for name in episodes.__all__:
        for argument in inspect.signature(getattr(episodes, name)).parameters:
            assert re.search(rf"`{name}\([^)]*\b{argument}\b", page)


@pytest.mark.parametrize("name", ["migrate", "convert", "compact"])
def test_the_flags_are_the_keyword_arguments(name):
    renamed = {"paths": "path", "to": "dest", "sources": "source", "scheduler": "executor"}
    flags = {renamed.get(each.name, each.name) for each in main.commands[name].params}
    assert flags - {"as_json", "recursive", "verbose"} == set(
        inspect.signature(getattr(hfx, name)).parameters
    )


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    assert [link for link in links if not exists(*link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_the_modules_that_the_architecture_names_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page)
    assert len(paths) > 30
    assert [p for p in paths if not ((ROOT / "hfx" / p).exists() or (ROOT / p).exists())] == []
