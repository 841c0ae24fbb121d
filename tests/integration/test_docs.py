"""Runs the examples in the README and the manual. Those in docstrings run as doctests."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import fracax
from fracax import study
from fracax.study import __main__ as command

ROOT = Path(__file__).parents[2]
PATHS = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = {path.name: path.read_text("utf-8") for path in PATHS}
EXAMPLES = {
    name: blocks
    for name, text in sorted(PAGES.items())
    if (blocks := re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)
    plt.close("all")


def test_study_commands_parse():
    text = "\n".join(PAGES.values()).replace("\\\n", " ")
    lines = re.findall(r"^python -m fracax\.study (.*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        assert command._parse_arguments(shlex.split(line)).data in command.PRESETS


def test_reference_lists_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: fracax\.(.*)", PAGES["reference.md"], re.MULTILINE)
    assert sorted(listed) == sorted([*fracax.__all__, *(f"study.{x}" for x in study.__all__)])


def test_readme_links_every_page_and_notebook():
    paths = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    links = [f"({path.relative_to(ROOT).as_posix()})" for path in paths]
    assert [link for link in links if link not in PAGES["README.md"]] == []
