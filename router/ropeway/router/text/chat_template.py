"""Compiles a chat template in the environment that transformers gives it."""

import json
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace

from ropeway.protos.errors import StartupError
from ropeway.router.text.template_steps import BoundedSandbox, count_copy


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Python looks some names up on an object, such as `__html__`, so a template may store none of their kind."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
        if isinstance(value, str):
            count_copy(value)
        super().__setitem__(name, value)


class _DictMaker:
    """Stands for `dict`, whose unbound methods would change a mapping behind the sandbox's back."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def compile_template(source: str) -> jinja2.Template:
    """The caller gives `strftime_now` to each rendering, since the time belongs to the request."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = BoundedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": refuse, "dict": _DictMaker(), "namespace": _Namespace}
    try:
        return sandbox.compile_bounded(source)
    except jinja2.TemplateError as error:
        raise StartupError(f"the chat template does not compile: {error}") from error
