"""Writes the manual's page of flags: `python -m ropeway.cli.manual > docs/reference/flags.md`."""

from collections import defaultdict
from collections.abc import Iterator

import click

from ropeway.cli.main import main

_INTRODUCTION = """# Flags

`python -m ropeway.cli.manual > docs/reference/flags.md` writes this page from the code.

A flag outranks `ROPEWAY_<FLAG>` in the environment, which outranks the TOML file given by `--config`. A switch has
both its names there too: `ROPEWAY_PREFIX_CACHE=false` is `--no-prefix-cache`. Each flag is listed once, under all the
commands that take it.
"""


def page() -> str:
    commands = {name: command for name, command in main.commands.items() if not command.hidden}
    lines = [_INTRODUCTION, "| Command | What it does |", "|---|---|"]
    takers: defaultdict[str, list[str]] = defaultdict(list)
    for name, command in commands.items():
        context = click.Context(command, show_default=True)
        usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
        lines.append(f"| `ropeway {_cell(usage)}` | {_cell(command.get_short_help_str(200))} |")
        for row in _rows(command, context):
            takers[row].append(name)
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for row, names in takers.items():
        groups[tuple(names)].append(row)
    with_flags = [command for command in commands.values() if command.params]
    for group, rows in groups.items():
        title = "Every command" if len(group) == len(with_flags) else ", ".join(group)
        lines += ["", f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines)


def _rows(command: click.Command, context: click.Context) -> Iterator[str]:
    for option in command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            extra = option.get_help_extra(context)
            spelling = option.opts[0] if option.is_flag else record[0].removesuffix(" RANGE")
            default = "" if option.is_flag else extra.get("required") or extra.get("default", "").strip("()")
            bounds = f" `{extra['range']}`" if "range" in extra else ""
            yield f"| `{_cell(spelling)}` | {_cell(default)} | {_cell(option.help or '')}{bounds} |"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    print(page())
