"""Chat templates that lean on the parts of jinja that each family's own template uses."""

# A system message folded into the first turn; slices, `%`, string methods, and refusal of turns out of order.
LLAMA2 = """\
{% if messages[0]['role'] == 'system' %}{% set rules = messages[0]['content'] %}{% set turns = messages[1:] %}\
{% else %}{% set rules = false %}{% set turns = messages %}{% endif %}\
{% for turn in turns %}\
{% if (turn['role'] == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('take turns') }}{% endif %}\
{% set said = '(' + rules + ')\\n\\n' + turn['content'] if loop.first and rules != false else turn['content'] %}\
{{ bos_token + 'a ' + said.strip() + ' b' if turn['role'] == 'user' else ' ' + said.strip() + ' ' + eos_token }}\
{% endfor %}"""

# Whitespace control, comments, variables that may be undefined, the date, and tests of a value's type.
LLAMA3 = """\
{{- bos_token }}
{%- if not today is defined %}
    {%- set today = strftime_now("%Y") | length if strftime_now is defined else "unknown" %}
{%- endif %}
{#- Nothing here reaches the model. #}
{{- "day " ~ today ~ ("tools" if tools is not none else "") ~ "\\n" }}
{%- for turn in messages %}
    {%- if 'tool_calls' not in turn and turn.content is not mapping and turn.content is iterable %}
        {{- '<' + turn.role + '>\\n\\n' + turn.content | trim + eos_token }}
    {%- endif %}
    {{- turn | tojson(indent=2) if loop.last }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<assistant>\\n\\n' }}
{%- endif %}
"""

# Filters over the messages, a namespace, loop controls, and block tags that are trimmed with their lines.
MISTRAL = """\
{% set questions = messages | selectattr("role", "equalto", "user") | list %}
{% set seen = namespace(turns=0) %}
{{ bos_token }}
{% for turn in messages | rejectattr("role", "equalto", "tool") %}
    {% if turn.tool_calls is defined and turn.tool_calls is not none %}
        {% continue %}
    {% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% for key, value in turn.items() if key != "role" %}
{{ seen.turns | string }}{{ "!" if turn == questions[-1] }} {{ value }}{{ eos_token }}
    {% endfor %}
{% endfor %}
"""

# Neighbours by index, a search from the end, and reasoning cut out of earlier answers.
QWEN = """\
{%- set last = namespace(question=-1) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role == "user" and turn.content is string and not turn.content.startswith("<result>") %}
        {%- set last.question = messages | length - 1 - loop.index0 %}
        {%- break %}
    {%- endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set said = turn.content.split("</think>")[-1].lstrip("\\n") if loop.index0 < last.question else turn.content %}
    {%- if loop.first or messages[loop.index0 - 1].role != turn.role %}
        {{- bos_token + turn.role + "\\n" }}
    {%- endif %}
    {{- said + ("calls" if turn.tool_calls or tools else "") + eos_token + "\\n" }}
{%- endfor %}
{%- if enable_thinking is defined and enable_thinking is false %}
    {{- "<think></think>" }}
{%- endif %}
"""

TEMPLATES = {"llama2": LLAMA2, "llama3": LLAMA3, "mistral": MISTRAL, "qwen": QWEN}
