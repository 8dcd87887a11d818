"""A model that reasons and calls tools, and says what a test tells it to."""

import json
import re
import time
from contextlib import contextmanager

from checkpoints import EOS, edit_json, save_byte_tokenizer
from family_templates import GEMMA_VALUE
from tokenizers import Tokenizer

from ropeway.fairness.threads import FairThreads
from ropeway.protos import inference_pb2 as api
from ropeway.protos.grammars import GrammarThreads
from ropeway.router.requests.scored_stream import stream_for
from ropeway.router.requests.validation import Limits, Validator
from ropeway.router.text.model_folder import read_model_folder
from ropeway.router.text.prompt import Prompts
from ropeway.router.text.prompt_choices import PromptChoices
from ropeway.router.text.token_bytes import TokenBytes
from ropeway.worker.grammars.compiler import Compiler
from ropeway.worker.link import frames


def _template(call, between="", before="", after="", comment=""):
    """Every format's template shows tools and turns alike. They differ in how they write an earlier call."""
    return (
        "{# " + comment + " #}{% for tool in tools or [] %}tool: {{ tool | tojson }}{{ '\\n' }}{% endfor %}"
        "{% for m in messages %}{{ m.role }}: "
        "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}" + before + "{% for each in m.tool_calls %}"
        "{% set name, arguments = each.function.name, each.function.arguments %}" + call + "{% if not loop.last %}"
        "" + between + "{% endif %}{% endfor %}" + after + "{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: "
        "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
        "{% if enable_thinking is true %}{{ '<think>\\n' }}{% endif %}{% endif %}"
    )


_BREAK = "{{ '\\n' }}"
_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}'
_GLM_CALL = (
    "<tool_call>{{ name }}¶{% for key, value in arguments | items %}<arg_key>{{ key }}</arg_key>¶"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>¶{% endfor %}</tool_call>"
)
TEMPLATES = {
    "hermes": _template(f"<tool_call>{_BREAK}{_OBJECT}}}{_BREAK}</tool_call>", _BREAK),
    "llama3": _template(
        '{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}', comment="<|start_header_id|>"
    ),
    "mistral list": _template(_OBJECT + ', "id": "{{ each.id }}"}', ", ", "[TOOL_CALLS][", "]"),
    "mistral": _template("[TOOL_CALLS]{{ name }}[CALL_ID]{{ each.id }}[ARGS]{{ arguments | tojson }}"),
    "qwen-xml": _template(
        "<tool_call>" + _BREAK + "<function={{ name }}>" + _BREAK + "{% for key, value in arguments | items %}"
        "<parameter={{ key }}>"
        + _BREAK
        + "{{ value | tojson if value is iterable and value is not string else value }}"
        "" + _BREAK + "</parameter>" + _BREAK + "{% endfor %}</function>" + _BREAK + "</tool_call>",
        _BREAK,
    ),
    "glm": _template(_GLM_CALL.replace("¶", _BREAK), _BREAK),
    "glm on one line": _template(_GLM_CALL.replace("¶", "")),
    "gemma4": GEMMA_VALUE + _template("<|tool_call>call:{{ name }}{{ value(arguments) }}<tool_call|>"),
    "olmo3": _template(
        "{{ name }}({% for key, value in arguments | items %}{{ key }}={{ value | tojson }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        _BREAK,
        "<function_calls>",
        "</function_calls>",
        comment="<functions>",
    ),
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
}
TOOLS = [{"name": "weather", "description": "The forecast.", "parameters": json.dumps(WEATHER)}, {"name": "now"}]


def save_agent_folder(folder, template=TEMPLATES["hermes"], special_tokens=()):
    """A folder with no weights, whose tokens are bytes. Its model reasons in <think> and writes Hermes calls."""
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", max_position_embeddings=30_000, eos_token_id=EOS)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def say(text):
    """Put this anywhere in a prompt or a message, and `scripted` answers with the text. The last one counts."""
    return f"«{text.encode().hex()}»"


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def analysis(text):
    return f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant"


def final(text):
    return f"<|channel|>final<|message|>{text}"


def harmony_call(name, **arguments):
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{json.dumps(arguments, ensure_ascii=False)}"


def scripted(context, request):
    """A FakeWorker's `next_token`. It tries to write what `say` was given and end its turn, as far as masks allow."""
    prompt = bytes(token for token in request.prompt if token < 256).decode(errors="replace")
    script = bytes.fromhex(prompt.rpartition("«")[2].partition("»")[0]) if "«" in prompt else b""
    index = len(context) - len(request.prompt)
    return script[index] if index < len(script) else EOS


def chat(text="hi", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def rendered(pipeline, message):
    chats = pipeline.prompts.chats
    return chats.render(chats.inputs(api.Chat(messages=[message])), PromptChoices())


def written(pipeline, calls, **message):
    """The assistant's turn, as the model's own template writes it."""
    calls = [{"id": "any", "name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    prompt = rendered(pipeline, {"role": "assistant", "tool_calls": calls, **message})
    return prompt.removeprefix("assistant: ").removesuffix("</s>assistant: ")


def own_turn(pipeline, chat, arguments, **message):
    """What a template puts between its prompt for an answer and the token that ends a turn with one call to "f"."""
    chats = pipeline.prompts.chats
    turn = {"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": json.dumps(arguments)}]}
    answered = chat | {"messages": [*chat["messages"], turn | message], "add_generation_prompt": False}
    prompt, whole = (chats.render(chats.inputs(api.Chat(**each)), PromptChoices()) for each in (chat, answered))
    if not whole.startswith(prompt):  # The prompt opens the reasoning, or rules it out, and the history does not.
        prompt = chats.render(chats.inputs(api.Chat(**chat, add_generation_prompt=False)), PromptChoices())
        assert whole.startswith(prompt)
        return _up_to_the_end(whole[whole.index(chats.tool_format.markers[0], len(prompt)) :], chats)
    return _up_to_the_end(whole.removeprefix(prompt), chats)


def _up_to_the_end(text, chats):
    ends = "<|im_end|>", "<|eot_id|>", "</s>", *chats.tool_format.turn_ends
    return re.split("|".join(map(re.escape, ends)), text)[0]


def one_tool(schema, **fields):
    return {"chat": chat(tools=[{"name": "f", "parameters": json.dumps(schema), **fields}])}


def under(schema):
    return {"structured_output": {"json_schema": schema if isinstance(schema, str) else json.dumps(schema)}}


class Parts:
    """What a caller makes of a stream's responses."""

    def __init__(self, responses):
        self.tokens = [token for response in responses for token in response.token_ids]
        self.reasoning = "".join(response.reasoning for response in responses)
        self.text = "".join(response.text for response in responses)
        self.ids, self.calls = [], []
        for response in responses:
            assert len({delta.index for delta in response.tool_calls}) == len(response.tool_calls)
            for delta in response.tool_calls:
                assert bool(delta.id) == bool(delta.name) == (delta.index == len(self.calls)), "only the first has them"
                if delta.name:
                    self.ids.append(delta.id)
                    self.calls.append((delta.name, ""))
                name, arguments = self.calls[delta.index]
                self.calls[delta.index] = name, arguments + delta.arguments
        finish = responses[-1].finish
        self.reason, self.reasoning_tokens = finish.reason, finish.usage.reasoning_tokens

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __repr__(self):
        return repr(vars(self))


class Pipeline:
    """The router's validation and parsing and the worker's masks, in one process and with no model between them."""

    def __init__(self, folder, threads, **flags):
        self.folder = folder
        self.model = read_model_folder(folder)
        self.prompts = Prompts(self.model, flags.pop("tool_format", None))
        self._validator = Validator(self.model, self.prompts, **flags)
        self._limits = Limits(20_000, 8_000, 30_000, self.model.vocab_size)
        self._threads = threads
        self._compiler = Compiler(FairThreads(threads, 2, 2, time.monotonic))
        self._last = None, None

    def validate(self, **fields):
        request = api.GenerateRequest(**{"sampling": {"seed": 1}} | fields)
        if not request.WhichOneof("input"):
            request.prompt = "hi"
        return self._threads.submit(self._validator.validate, request, self._limits).result()

    def matcher(self, **fields):
        valid = self.validate(**fields)
        valid.submit.weight = 1
        self._compiler.set_vocabulary(b"", valid.vocabulary.vocabulary)
        self._compiler.submit(frames.decode_request(b"", valid.submit, self.model.vocab_size, 0), valid.submit.grammar)
        while not (finished := self._compiler.take_finished()):
            self._threads.submit(int).result()
        self._compiler.release(finished[0][0].key)
        return finished[0][1].result()

    def _copy_of_matcher(self, fields):
        """Tests try many answers to one request, so its grammar is compiled once."""
        if self._last[0] != repr(fields):
            self._last = repr(fields), self.matcher(**fields)
        return self._last[1].fork()

    def tokens(self, text):
        """Those of a whole answer, with the end of the turn."""
        return [*self.model.tokenizer.encode(text, add_special_tokens=False).ids, min(self.model.eos_ids)]

    def accepts(self, text, **fields):
        matcher = self._copy_of_matcher(fields)
        for token in self.tokens(text):
            if not matcher.allows(token):
                return False
            matcher.advance([token])
        return True

    def sample(self, dice, limit=400, **fields):
        """A random walk under the masks. It favours what closes a value, so that most walks end."""
        matcher, tokens = self._copy_of_matcher(fields), []
        while len(tokens) < limit and EOS not in tokens:
            options = allowed(matcher.mask)
            assert options, matcher.error
            weights = [60 if token in (EOS, *b'"}]') else 8 if token in (*b",\\<[{\n",) else 1 for token in options]
            tokens += dice.choices(options, weights)
            matcher.advance(tokens[-1:])
        return tokens

    def mutate(self, dice, text, limit=300, **fields):
        """Write a text under the masks, but for a random token now and then. What is then not allowed is skipped."""
        matcher, wanted, tokens = self._copy_of_matcher(fields), self.tokens(text), []
        rate = 2 / len(wanted)
        while len(tokens) < limit and EOS not in tokens:
            fitting = next((at for at, token in enumerate(wanted) if matcher.allows(token)), None)
            if fitting is None or dice.random() < rate:
                options = allowed(matcher.mask)
                assert options, matcher.error
                tokens += dice.choices(options, [60 if token in (EOS, *b'"}]') else 1 for token in options])
                del wanted[: dice.randrange(2)]
            else:
                tokens.append(wanted[fitting])
                del wanted[: fitting + 1]
            matcher.advance(tokens[-1:])
        return tokens

    def stream(self, **fields):
        return stream_for("id", self.validate(**fields), TokenBytes(self.model.tokenizer), 0.0)

    def parse(self, tokens, dice=None, **fields):
        """Responses are taken after every token, or with `dice` after a random one in ten."""
        stream, responses = self.stream(**fields), []
        for token in self.tokens(tokens) if isinstance(tokens, str) else tokens:
            stream.push(len(stream.output), token, None)
            if stream.ended:
                break
            if dice is None or dice.random() < 0.1:
                responses.append(stream.take_response())
        return Parts([*responses, stream.take_response()])


@contextmanager
def pipelines(tmp_path_factory):
    """Yields a function from a template to a Pipeline."""
    with GrammarThreads() as threads:

        def make(template=TEMPLATES["hermes"], special_tokens=(), **flags):
            folder = save_agent_folder(tmp_path_factory.mktemp("agent"), template, special_tokens)
            return Pipeline(folder, threads, **flags)

        yield make


def allowed(mask):
    bits = int.from_bytes(mask, "little")
    return [token for token in range(8 * len(mask)) if bits >> token & 1]
