"""Holds the manual to the code: its flags, links, source paths and function names."""

import re
import shlex
from pathlib import Path

import click
import pytest

from ropeway.cli import manual
from ropeway.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = "client|common|deploy|docs|kernels|loadtest|protos|router|tests|worker|\\.ci"
CODE_BLOCK = re.compile(r"^```.*?^```", re.M | re.S)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def links(page):
    """The file and the anchor of each link that stays within the repository."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_page_of_flags_is_what_the_code_generates():
    assert (ROOT / "docs/reference/flags.md").read_text() == manual.page() + "\n", "see the top of that page"


def test_every_command_in_the_manual_has_real_flags():
    """Those that start a server or take minutes are only parsed. test_examples.py runs the rest."""
    blocks = re.findall(r"^```sh\n(.*?)^```", "".join(page.read_text() for page in PAGES), re.M | re.S)
    lines = re.findall(r"^(?:deploy/run )?ropeway (.*)", "".join(blocks).replace("\\\n", " "), re.M)

    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        command = main.commands[name]
        if isinstance(command, click.Group):
            command = command.get_command(click.Context(command), arguments.pop(0))
        command.make_parser(click.Context(command, **command.context_settings)).parse_args(arguments)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_to_every_page():
    readme, *others = PAGES

    assert set(others) <= {target for target, _ in links(readme)}


@each_page
def test_source_paths_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{SOURCE_FOLDERS})/[\w./-]*[\w/]", page.read_text())

    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_a_source_file_is_a_link_or_has_its_whole_path(page):
    """A bare name such as `engine.py` would escape the checks above."""
    assert re.findall(rf"(?<!\[)`(?!(?:{SOURCE_FOLDERS})/)[\w/]+\.py`", page.read_text()) == []


@each_page
def test_a_name_that_links_to_source_is_defined_there(page):
    for name, target in re.findall(r"\[`([\w.]+)`\]\(([^)]+\.py)\)", page.read_text()):
        source = page.parent / target
        if name != source.name:
            for part in name.split("."):
                assert re.search(rf"\b(def|class) {part}\b|^{part}\b", source.read_text(), re.M), name
