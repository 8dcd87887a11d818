"""Chat templates that each refuse, or silently leave out, what one family's own template does."""

_TOOLS = "{% for tool in tools or [] %}(tool {{ tool | tojson }}){% endfor %}"
_TAGGED_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
_SPLIT_SYSTEM = (
    "{% set rules = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
)
# The user and the assistant must take turns, apart from calls and their results.
_TAKE_TURNS = (
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('take turns') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
)
_CHECK_IDS = (
    "{% for id in m.tool_calls | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}"
    "{{ raise_exception('an id has nine characters') if id | length != 9 }}{% endfor %}"
)

# Like Qwen2.5's, Qwen3's and Granite's: any order, with no ids, and nothing of a role that it does not know.
LENIENT = (
    _TOOLS + "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "({{ m.role }}: {{ m.content }}" + _TAGGED_CALLS + "){% endfor %}"
)

# Like Qwen3.5's: a system message only at the start, at least one question, and only the reasoning since the last.
ONE_SYSTEM = (
    _TOOLS + "{% set last = namespace(question=none) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{{ raise_exception('no question') if last.question is none }}{% for m in messages %}"
    "{{ raise_exception('late system') if m.role == 'system' and not loop.first }}"
    "{{ raise_exception('unknown role') if m.role not in ['system', 'user', 'assistant', 'tool'] }}({{ m.role }}: "
    "{% if m.reasoning_content and loop.index > last.question %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}" + _TAGGED_CALLS + "){% endfor %}"
)

# Like Llama 3's: one call a turn, no text beside it, and with tools the first turn is taken to be a question.
ONE_CALL = (
    "{# <|start_header_id|> #}" + _SPLIT_SYSTEM + "(system: {{ rules }}){% if tools %}"
    "{{ raise_exception('no question') if not turns }}(user: " + _TOOLS + "{{ turns[0].content }}){% endif %}"
    "{% for m in (turns[1:] if tools else turns) %}({{ m.role }}: {% if m.tool_calls %}"
    "{{ raise_exception('one call') if m.tool_calls | length > 1 }}{% set call = m.tool_calls[0].function %}"
    '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}){% endfor %}"
)

# Like Mistral Small's: strict turns, ids of nine characters, and no text beside calls.
ALTERNATING = (
    _SPLIT_SYSTEM + _TAKE_TURNS + _TOOLS + "(system: {{ rules }}){% for m in turns %}" + _CHECK_IDS + "({{ m.role }}: "
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    "{% else %}{{ m.content }}{% endfor %}){% endfor %}"
)

# Like Mistral Nemo's: as above, and the system prompt goes only into a question that ends the history.
SYSTEM_LAST = (
    _SPLIT_SYSTEM + _TAKE_TURNS + _TOOLS + "{% for m in turns %}" + _CHECK_IDS + "({{ m.role }}: "
    "{{ raise_exception('late system') if m.role == 'system' }}"
    "{{ rules + '\\n\\n' if rules and loop.last and m.role == 'user' }}"
    "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    "{% else %}{{ m.content }}{% endif %}){% endfor %}"
)

# Like Gemma 3's: every message counts as a turn, and it knows nothing of tools.
NO_TOOLS = (
    _SPLIT_SYSTEM + "{% for m in turns %}{{ raise_exception('take turns') if (m.role == 'user') != loop.index is odd }}"
    "({{ m.role }}: {{ rules + '\\n\\n' if rules and loop.first }}{{ m.content }}){% endfor %}"
)

# Like Gemma 2's: as above, with no system message at all.
NO_SYSTEM = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + NO_TOOLS

# Like that of DeepSeek-R1's distillations: only the last system message is kept, and it goes to the start.
LAST_SYSTEM = (
    "{% set kept = namespace(rules='') %}"
    "{% for m in messages if m.role == 'system' %}{% set kept.rules = m.content %}{% endfor %}{{ kept.rules }}"
    "{% for m in messages if m.role != 'system' %}({{ m.role }}: {{ m.content }}){% endfor %}"
)

# Like Hermes 3's: it fails on a tool that has no description or no parameters.
WHOLE_TOOLS = (
    "{% for tool in tools or [] %}{{ '(tool ' + tool.function.name + ': ' + tool.function.description }}"
    "{{ tool.function.parameters.properties | list }}){% endfor %}" + LENIENT.removeprefix(_TOOLS)
)

STRICT_TEMPLATES = {
    "lenient": LENIENT,
    "one system": ONE_SYSTEM,
    "one call": ONE_CALL,
    "alternating": ALTERNATING,
    "system last": SYSTEM_LAST,
    "no tools": NO_TOOLS,
    "no system": NO_SYSTEM,
    "last system": LAST_SYSTEM,
    "whole tools": WHOLE_TOOLS,
}
