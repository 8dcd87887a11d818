"""The patterns of the formats that are enforced. Any other format is an annotation, as the standard has it.

They leave out what the RFCs allow but common readers refuse: the year 0, a leap second and an endless duration.
"""

from functools import cache

from ropeway.router.grammars.terminals.patterns import parse_pattern
from ropeway.router.grammars.terminals.strings import Pattern

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # The multiples of 4 from 04 to 96.
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_DATE = rf"(?:(?:{_YEAR})-(?:{_DAY})|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_MINUTE})"
_PERIOD = r"(?:\d{1,6}Y)?(?:\d{1,6}M)?(?:\d{1,6}D)?(?:T(?=\d)(?:\d{1,5}H)?(?:\d{1,7}M)?(?:\d{1,9}(?:\.\d+)?S)?)?"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_PIECE = f"{_HEX}{{1,4}}"
_LAST_TWO = f"(?:{_PIECE}:{_PIECE}|{_IPV4})"
_AFTER_GAP = [*(f"(?:{_PIECE}:){{{5 - before}}}{_LAST_TWO}" for before in range(6)), _PIECE, ""]
_BEFORE_GAP = ["", *(f"(?:{_PIECE}(?::{_PIECE}){{0,{more}}})?" for more in range(7))]
_IPV6 = "|".join([f"(?:{_PIECE}:){{6}}{_LAST_TWO}", *map("::".join, zip(_BEFORE_GAP, _AFTER_GAP, strict=True))])
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri_character(more: str) -> str:
    return rf"(?:[\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_AUTHORITY = rf"(?:{_uri_character(':')}*@)?(?:\[(?:{_IPV6})\]|{_uri_character('')}*)(?::\d*)?"
_PATH = f"//{_AUTHORITY}(?:/{_uri_character(':@/')}*)?|/?(?:{_uri_character(':@')}{_uri_character(':@/')}*)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:\d{{1,6}}W|(?=.){_PERIOD})",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": rf"{_HOSTNAME}\.?",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_PATH})(?:\?{_uri_character(':@/?')}*)?(?:#{_uri_character(':@/?')}*)?",
    # These are Pydantic's.
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}


def format_pattern(name: object) -> Pattern | None:
    return _parsed(name) if isinstance(name, str) and name in _FORMATS else None


@cache
def _parsed(name: str) -> Pattern:
    return Pattern(parse_pattern(f"^(?:{_FORMATS[name]})$"))
