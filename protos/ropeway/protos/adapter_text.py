"""Internal: the files of an adapter that decide its prompts and its text. Workers read them, and routers use them."""

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEXT_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
MAX_TEXT_BYTES = 60 << 20  # They travel in one frame.
