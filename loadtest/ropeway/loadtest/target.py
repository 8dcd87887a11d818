"""A server to be measured, and how the command line names one."""

import re
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Self

from ropeway.loadtest.drivers import Driver, connect_llama_cpp, connect_ropeway

SPELLING = re.compile(
    r"(?:(?P<name>.+)=)?(?P<address>(?P<url>https?://)?(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>\d{1,5}))/?", re.ASCII
)


class TargetError(Exception):
    """A target cannot be measured at all."""


@dataclass(frozen=True)
class Target:
    name: str
    protocol: Literal["ropeway", "llama.cpp"]
    address: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = SPELLING.fullmatch(text)
        if not match or not text.isprintable() or not 0 < int(match["port"]) < 2**16:
            raise TargetError(
                f"target {text!r} is neither [NAME=]HOST:PORT, for ropeway, nor [NAME=]http://HOST:PORT, for llama.cpp"
            )
        return cls(match["name"] or match["address"], "llama.cpp" if match["url"] else "ropeway", match["address"])

    def connect(self) -> AbstractAsyncContextManager[Driver]:
        return {"ropeway": connect_ropeway, "llama.cpp": connect_llama_cpp}[self.protocol](self.address)
