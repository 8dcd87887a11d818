import re
from pathlib import Path

import pytest

from ropeway.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_flag_is_in_the_manual():
    mentioned = set(re.findall(r"--[a-z][a-z-]+", "".join(page.read_text() for page in PAGES)))
    options = [option for command in main.commands.values() for option in command.params if option.opts[0][0] == "-"]

    assert [o.opts for o in options if not o.hidden and not mentioned & {*o.opts, *o.secondary_opts}] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
