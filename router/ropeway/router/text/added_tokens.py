"""Adds the tokens that tokenizer_config.json names and tokenizer.json lacks, as transformers does."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from ropeway.protos.errors import StartupError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens with these roles get their ids first, in this order.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def add_configured_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], defaults: dict[str, str], older: dict[str, int], reset: bool
) -> list[Any]:
    """Return what the fingerprint must learn of the change. It already has the spelling of each role in `settings`.

    `defaults` are the class's tokens by role, and `older` is added_tokens.json. With `reset`, special tokens lose
    their flags.
    """
    try:
        tokens = _missing_tokens(tokenizer, defaults | settings, older, reset)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"tokenizer_config.json has a malformed added or special token: {error!r}") from error
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(tokens)
    spellings = [settings[role] for role in _roles(settings) if isinstance(settings[role], str)]
    implied = [_described(_token(each, True)) for each in spellings if not (reset and each in known)]
    return [described for described in map(_described, tokens) if described not in implied]


def spellings_by_role(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {role: settings[role] for role in _roles(settings)}
    return {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items()}


def _missing_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], older: dict[str, int], reset: bool
) -> list[AddedToken]:
    stored = tokenizer.get_added_tokens_decoder()
    present = {token.content: _described(token) for token in stored.values()}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    with_roles = [settings[role] for role in _roles(settings)]
    if isinstance(extra, dict):
        with_roles += extra.values()
        extra = settings.get("additional_special_tokens", [])
    named = [_token(each, True) for each in with_roles]
    special = [*named, *(_token(each, True) for each in extra)]
    named_spellings, special_spellings = ({token.content for token in each} for each in (named, special))

    tokens: dict[str, AddedToken] = {}
    numbered = settings.get("added_tokens_decoder", {})
    for index in sorted(numbered.keys(), key=int):
        token = _token(numbered[index], numbered[index]["content"] in named_spellings)
        if _described(token) != present.get(token.content):
            tokens[token.content] = token
    for content in sorted(older, key=older.__getitem__):
        if older[content] not in stored and content not in present:
            tokens[content] = _token(content, content in special_spellings)
    for token in special:
        plain = _token(token.content, True)
        if reset and token.content and (token.content in tokens or _described(plain) != present.get(token.content)):
            tokens[token.content] = plain
        elif token.content and token.content not in present:
            tokens.setdefault(token.content, token)
    return list(tokens.values())


def _roles(settings: dict[str, Any]) -> list[str]:
    others = [key for key in settings if key.endswith("_token") and key not in _ROLES]
    return [role for role in (*_ROLES, *others) if isinstance(settings.get(role), str | dict)]


def _token(given: str | dict[str, Any], special: bool) -> AddedToken:
    fields: dict[str, Any] = {"content": given} if isinstance(given, str) else given
    flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
    flags["special"] = special or flags.get("special", False)
    flags.setdefault("normalized", not flags["special"])
    return AddedToken(fields["content"], **flags)


def _described(token: AddedToken) -> list[Any]:
    return [token.content, *(getattr(token, flag) for flag in _FLAGS)]
