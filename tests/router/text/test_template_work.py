"""A template is a program, and some take time with the square of a chat's length. The router bounds that."""

import asyncio
import threading

import jinja2
import pytest
from agents import pipelines
from family_templates import templates_of

from ropeway.fairness.queue import SchedulingInfo
from ropeway.protos import inference_pb2 as api
from ropeway.router.api.intake import Intake, work_size
from ropeway.router.errors import CONTEXT_LENGTH_EXCEEDED, InvalidRequest
from ropeway.router.text.chat_template import compile_template
from ropeway.router.text.prompt_choices import PromptChoices
from ropeway.router.text.template_steps import TooManySteps

# Each message looks for the next one, and the search goes on idly after it has found that.
SEARCHES = [
    "{% if not ns.found %}{{ messages[j].role }}{% set ns.found = true %}{% endif %}",
    "{% if ns.found %}{% elif messages[j].role %}{{ messages[j].role }}{% set ns.found = true %}{% endif %}",
]
# These have something left to do once the flag is set.
NOT_SEARCHES = [
    "{% if not ns.found %}{% set ns.found = true %}{% else %}{{ j }}{% endif %}",
    "{% if not ns.found %}{% set ns.found = true %}{% elif j %}{{ j }}{% endif %}",
    "{% if not ns.found %}{% set ns.found = true %}{% endif %}{{ j }}",
    "{% if ns.found %}{{ j }}{% else %}{% set ns.found = true %}{% endif %}",
    "{% if not loop.first %}{{ j }}{% endif %}",
    "{% if not j.real %}{{ j }}{% endif %}",
]


def scanning(body, positions="range(loop.index, messages | length)"):
    return (
        "{% for m in messages %}{% set ns = namespace(found=false) %}"
        f"{{% for j in {positions} %}}{body}{{% endfor %}}{{{{ m.content }}}}{{% endfor %}}"
    )


def turns(count):
    return [{"role": ["user", "assistant"][index % 2], "content": "a"} for index in range(count)]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make


def rendered(pipeline, messages):
    chats = pipeline.prompts.chats
    return chats.render(chats.inputs(api.Chat(messages=messages)), PromptChoices())


def test_a_chat_that_keeps_its_template_busy_is_refused_as_too_long(make):
    pipeline = make(scanning(""))

    assert rendered(pipeline, turns(1001)) == "a" * 1001
    with pytest.raises(InvalidRequest, match="steps") as refusal:
        pipeline.validate(chat={"messages": turns(2001)})
    assert refusal.value.code == CONTEXT_LENGTH_EXCEEDED


def test_so_is_one_that_makes_it_copy_a_long_text_again_and_again(make):
    template = (
        "{% set ns = namespace(text='') %}"
        "{% for part in messages[0].content.split(',') %}{% set ns.text = ns.text + part %}{% endfor %}"
    )

    with pytest.raises(TooManySteps):
        rendered(make(template), [{"role": "user", "content": "a" * 1_000_000 + "," * 20_000}])


@pytest.mark.parametrize("body", SEARCHES)
def test_a_search_stops_once_it_has_found_what_it_looks_for(make, body):
    assert rendered(make(scanning(body)), turns(2001)) == "assistantausera" * 1000 + "a"


@pytest.mark.parametrize("body", SEARCHES + NOT_SEARCHES)
def test_a_loop_gives_what_jinja_gives(body):
    source = scanning(body, "[1, 0, 2]")

    assert compile_template(source).render(messages=turns(3)) == jinja2.Template(source).render(messages=turns(3))


def test_gemmas_own_templates_take_a_long_chat(make, pytestconfig):
    own = [template for name, (_, template) in templates_of(pytestconfig, "gemma4").items() if name != "gemma4"]
    if not own:
        pytest.skip("needs --chat-templates with Gemma 4's")
    for template in own:
        assert rendered(make(template), turns(2001)).count("<turn|>") == 2001


@pytest.mark.parametrize(
    ("messages", "thread"),
    [(turns(9), "MainThread"), (turns(99), "tokenizer"), ([{"tool_calls": [{}] * 99}], "tokenizer")],
    ids=["few", "messages", "calls"],
)
def test_a_small_chat_of_many_entries_is_not_rendered_on_the_event_loop(messages, thread):
    size = work_size(api.GenerateRequest(chat={"messages": messages}), 0)
    intake = Intake(None)

    ran_on = asyncio.run(intake.run(threading.current_thread, size, SchedulingInfo("tenant")))

    assert ran_on.name.startswith(thread)
