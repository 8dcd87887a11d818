import re
import shlex
from pathlib import Path

import click
import pytest

from ropeway.cli import manual
from ropeway.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_flags_is_what_the_code_generates():
    assert (ROOT / "docs/flags.md").read_text() == manual.page() + "\n", "see the top of that page"


def test_every_command_in_the_manual_has_real_flags():
    """Those that start a server or take minutes are only parsed. test_examples.py runs the rest."""
    blocks = re.findall(r"^```sh\n(.*?)^```", "".join(page.read_text() for page in PAGES), re.M | re.S)
    lines = re.findall(r"^(?:deploy/run )?ropeway (.*)", "".join(blocks).replace("\\\n", " "), re.M)

    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        command = main.commands[name]
        command.make_parser(click.Context(command)).parse_args(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
