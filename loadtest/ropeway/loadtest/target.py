"""A server to be measured, and how the command line names one."""

import re
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Self

from ropeway.loadtest.drivers import Driver
from ropeway.loadtest.drivers.credentials import read_credentials
from ropeway.loadtest.drivers.llama_cpp import connect_llama_cpp
from ropeway.loadtest.drivers.openai import connect_openai
from ropeway.loadtest.drivers.ropeway import connect_ropeway

Protocol = Literal["ropeway", "llama.cpp", "openai"]

_HOST, _PORT = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])", r":(?P<port>\d{1,5})"
_MODEL = r"(?:#[^\s=]+)?"
SPELLINGS: dict[Protocol, str] = {
    "ropeway": f"(?:grpcs://)?{_HOST}{_PORT}{_MODEL}",
    "llama.cpp": rf"https?://{_HOST}{_PORT}",
    "openai": rf"https?://{_HOST}(?:{_PORT})?(?:/[\w.-]+)*/v1{_MODEL}",
}


class TargetError(Exception):
    """A target cannot be measured at all."""


@dataclass(frozen=True)
class Target:
    name: str
    protocol: Protocol
    address: str

    @classmethod
    def parse(cls, text: str) -> Self:
        for protocol, spelling in SPELLINGS.items():
            match = re.fullmatch(rf"(?:(?P<name>.+)=)?(?P<address>{spelling})", text.removesuffix("/"), re.ASCII)
            if match and text.isprintable() and 0 < int(match["port"] or 80) < 2**16:
                return cls(match["name"] or match["address"], protocol, match["address"])
        raise TargetError(
            f"target {text!r} is neither [NAME=][grpcs://]HOST:PORT[#MODEL], for ropeway, "
            "nor [NAME=]http://HOST[:PORT]/v1[#MODEL], for an OpenAI-compatible server, "
            "nor [NAME=]http://HOST:PORT, for llama.cpp"
        )

    def connect(self) -> AbstractAsyncContextManager[Driver]:
        connectors = {"ropeway": connect_ropeway, "llama.cpp": connect_llama_cpp, "openai": connect_openai}
        try:
            credentials = read_credentials()
        except ValueError as error:
            raise TargetError(str(error)) from None
        return connectors[self.protocol](self.address, credentials)
