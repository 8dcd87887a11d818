"""Bounds the work of a chat template. Some, such as Gemma 4's and gpt-oss's, scan the whole chat for each message.

Work is counted in steps and not in seconds, so that every router takes the same chats.
"""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import chain, compress, repeat
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_TEMPLATE_STEPS = 1_000_000  # Each pass of a loop is a step, and so is each call.
_CHARACTERS_PER_STEP = 1 << 14

_steps_left: ContextVar[Iterator[bool]] = ContextVar("steps_left")


class TooManySteps(Exception):
    def __init__(self) -> None:
        super().__init__(f"takes the chat template more than {MAX_TEMPLATE_STEPS} steps")


class _BoundedTemplate(jinja2.Template):
    def render(self, *args: Any, **kwargs: Any) -> str:
        _steps_left.set(chain(repeat(True, MAX_TEMPLATE_STEPS), iter(_refuse, None)))
        return super().render(*args, **kwargs)


class BoundedSandbox(ImmutableSandboxedEnvironment):
    """A template from `compile_bounded` raises TooManySteps if one rendering takes too many."""

    template_class = _BoundedTemplate

    def compile_bounded(self, source: str) -> jinja2.Template:
        self.filters["counted"] = _counted
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            _end_when_idle(loop)
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        next(_steps_left.get())
        return super().call(context, function, *args, **kwargs)


def count_copy(text: str) -> None:
    """Take the steps for storing a text. A loop that adds to one copies all of it on each pass."""
    for _ in range(len(text) // _CHARACTERS_PER_STEP):
        next(_steps_left.get())


def _refuse() -> NoReturn:
    raise TooManySteps


@jinja2.pass_context  # This keeps the compiler from running it on a constant.
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return compress(items, _steps_left.get())


def _end_when_idle(loop: nodes.For) -> None:
    """Add the `break` that a search leaves out, when its whole body is skipped once it has set a flag.

    A pass that does nothing leaves the flag as it is, so every later pass would do nothing too.
    """
    match loop:
        case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as branch], else_=[], test=None):
            flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        case _:
            return
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)) or flag.node.name in (item, "loop"):
        return
    if not branch.body:
        branch.body = [nodes.Break(lineno=branch.lineno)]
    elif not (branch.elif_ or branch.else_):
        branch.else_ = [nodes.Break(lineno=branch.lineno)]
