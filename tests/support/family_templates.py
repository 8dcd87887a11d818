"""Small templates with the habits of newer families' own, and the special tokens of each family."""

from dataclasses import dataclass

GEMMA_VALUE = """\
{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}\
{% for key in v | sort %}{{ key }}:{{ value(v[key]) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}\
{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ '' if loop.last else ',' }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""

# Results are part of the model's turn, and name their tools. The text beside calls comes after them.
_GEMMA = (
    GEMMA_VALUE
    + r"""
{{- '<|think|>' if enable_thinking }}{% for tool in tools or [] %}<|tool>{{ value(tool.function) }}<tool|>{% endfor %}
{%- set turn = namespace(open=false) %}
{%- for m in messages %}{% if m.role != 'tool' %}
    {{- '<|turn>' ~ m.role ~ '\n' if m.role != 'assistant' or not turn.open }}
    {{- '<|channel>thought\n' ~ m.reasoning_content ~ '\n<channel|>' if m.reasoning_content }}
    {%- for call in m.tool_calls -%}
        <|tool_call>call:{{ call.function.name ~ value(call.function.arguments) }}<tool_call|>
    {%- endfor %}
    {%- for call in m.tool_calls %}{% for result in messages if result.tool_call_id == call.id -%}
        <|tool_response>{{ call.function.name ~ value(result.content) }}<tool_response|>
    {%- endfor %}{% endfor %}
    {%- set turn.open = m.tool_calls and not m.content and not loop.last %}
    {{- m.content }}{{ '<turn|>\n' if not turn.open }}
{%- endif %}{% endfor %}
{{- '<|turn>assistant\n' if add_generation_prompt and not turn.open }}"""
)

# It shows one call a message, and takes the text beside a call for reasoning.
_HARMONY = r"""
{%- macro message(author, text, end='<|end|>') %}<|start|>{{ author }}<|message|>{{ text }}{{ end }}{% endmacro %}
{{- message('system', strftime_now('%F') ~ ' Reasoning: ' ~ reasoning_effort | default('medium')) }}
{%- for tool in tools or [] %}
    {{- message('developer', tool.function.description + tool.function | tojson) }}
    {%- for each in tool.function.parameters.get('properties', {}).values() if each.enum and each.default is defined %}
        {{- 'default ' + each.default }}
    {%- endfor %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {{- raise_exception('markup') if '<|channel|>analysis<|message|>' in m.content }}
        {{- raise_exception('both') if m.tool_calls and m.content and m.thinking }}
        {%- set analysis = m.thinking or (m.tool_calls and m.content) %}
        {{- message('assistant<|channel|>analysis', analysis) if analysis }}
        {%- for call in (m.tool_calls or [])[:1] %}
            {%- set header = 'assistant to=functions.' ~ call.function.name ~ '<|channel|>commentary json' %}
            {{- message(header, call.function.arguments | tojson, '<|call|>') }}
        {%- else %}
            {{- message('assistant<|channel|>final', m.content, '<|end|>' if add_generation_prompt else '<|return|>') }}
        {%- endfor %}
    {%- elif m.role != 'system' or loop.first %}
        {{- message(m.role, m.content) }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""

# The model itself writes the line break that follows its role, and that which follows its reasoning.
_GLM = r"""[gMASK]{{ tools | tojson if tools }}
{%- for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>
    {{- '\n<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}{{ '\n' ~ m.content if m.content }}
    {%- for call in m.tool_calls %}{{ '\n<tool_call>' ~ call.function.name ~ '\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<arg_key>' ~ key ~ '</arg_key>\n<arg_value>' ~ (value if value is string else value | tojson) }}
            {{- '</arg_value>\n' }}
        {%- endfor %}</tool_call>
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '\n<think></think>' if enable_thinking is false }}{% endif %}"""

# Reasoning is a part of the content. Turns must alternate, and no answer may be empty.
_MINISTRAL = r"""{{ tools | tojson if tools }}{% set spoken = namespace(role='') %}
{%- for m in messages %}
    {%- if m.role in ('user', 'assistant') and not m.tool_calls %}
        {{- raise_exception('take turns') if m.role == spoken.role }}{% set spoken.role = m.role %}
    {%- endif %}
    {%- if m.role == 'assistant' %}
        {{- raise_exception('empty') if not (m.content or m.tool_calls) }}
        {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
            {{- '[THINK]' ~ part.thinking ~ '[/THINK]' if part.type == 'thinking' else part.text }}
        {%- endfor %}
        {%- for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
        {%- endfor %}{{ eos_token }}
    {%- else %}[INST]{{ m.content }}[/INST]{% endif %}
{%- endfor %}"""


@dataclass(frozen=True)
class Family:
    own_files: str  # A pattern for the names of its own templates.
    tool_format: str
    special_tokens: str  # With spaces between them.
    template: str | None = None


FAMILIES = {
    "gemma4": Family(
        "*gemma-4*",
        "gemma4",
        '<|turn> <turn|> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> '
        "<|tool_response> <tool_response|> <|image|>",
        _GEMMA,
    ),
    "gpt-oss": Family(
        "*gpt-oss*", "harmony", "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|>", _HARMONY
    ),
    "glm": Family(
        "*GLM-4*",
        "glm",
        "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <tool_call> </tool_call> "
        "<arg_key> </arg_key> <arg_value> </arg_value> <tool_response> </tool_response> /nothink",
        _GLM,
    ),
    "ministral": Family(
        "*Ministral-3*",
        "mistral",
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] "
        "[TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
        _MINISTRAL,
    ),
    "olmo3": Family(
        "*Olmo-3*Instruct*",
        "olmo3",
        "<|im_start|> <|im_end|> <functions> </functions> <function_calls> </function_calls>",
    ),
}
FAMILY_TEMPLATES = {name: family.template for name, family in FAMILIES.items() if family.template}


def templates_of(config, *names):
    """Return the families' small templates and, if they are at hand, their own. Each comes with its family."""
    found = {}
    for name in names or FAMILIES:
        family = FAMILIES[name]
        if family.template:
            found[name] = family, family.template
        for file in sorted(config.getoption("chat_templates").glob(f"{family.own_files}.jinja")):
            found[file.stem] = family, file.read_text()
    return found
