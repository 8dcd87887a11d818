"""Which of a server's models answer the rows of a batch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ropeway.batch.rows import Rows
from ropeway.cli.flags.connection import first_client, several_models
from ropeway.client import ModelInfo


@dataclass(frozen=True)
class Models:
    default: ModelInfo | None  # The one for rows that name none. A server with several may need none.
    several: tuple[str, ...]  # The name of each, or nothing on a server that needs no choice.
    naming_lines: Collection[int]  # Those of the rows that name their model.

    def may_answer(self, line: int) -> tuple[str, ...]:
        """Return the models that an earlier result of that row may be from. Its digest covers the name that it gave."""
        if self.default is None or (self.several and line in self.naming_lines):
            return self.several
        return (self.default.model,)


def find_models(rows: Rows, flags: Mapping[str, Any]) -> Models:
    """Ask the server, which refuses a wrong --model, and a missing one if a row needs it."""
    with first_client({**flags, "model": None}) as client:
        several = several_models(client)
        needs_default = flags["model"] or not several or len(rows.naming_lines) < len(rows.digests)
        default = client.model_info(model=flags["model"]) if needs_default else None
    return Models(default, several, rows.naming_lines)
