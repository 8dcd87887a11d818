"""Prompts that ask for changes to some of the project's own source files."""

import inspect
from types import ModuleType

from ropeway.worker.scheduling import original_context, waiting
from ropeway.worker.scheduling.cache import block_pool, host_pool

CATEGORY = "edit"
_WHOLE_FILE = "Reply with the whole file."
_RENAMES = (block_pool, "BlockPool", "PagePool"), (host_pool, "HostPool", "SwapPool"), (waiting, "push", "enqueue")
# Each file has a copy in another folder, in which a name differs.
_COPIES = (host_pool, "HostPool", "SwapPool"), (original_context, "request", "job")
_TASKS = {
    "comments": f"Add a comment above each line of this file. {_WHOLE_FILE}",
    "logging": f"Add logging to every method of this file. {_WHOLE_FILE}",
    "port": "Rewrite this file in JavaScript.",
    "tests": "Write unit tests for this file.",
}


def renames() -> list[str]:
    """Ask for files back, each with one name changed."""
    task = "```python\n{}```\n\nRename `{}` to `{}` in this file. Reply with the whole file, and change nothing else."
    return [task.format(inspect.getsource(module), old, new) for module, old, new in _RENAMES]


def similar_pairs() -> list[tuple[str, str, str]]:
    """Return each task's name with two prompts: one for a file, and one for its copy."""
    return [
        (name, _prompt("server", module, task), _prompt("vendor/server", module, task).replace(old, new))
        for name, task in _TASKS.items()
        for module, old, new in _COPIES
    ]


def _prompt(folder: str, module: ModuleType, task: str) -> str:
    name = inspect.getmodulename(inspect.getfile(module))
    return f"`{folder}/{name}.py`:\n```python\n{inspect.getsource(module)}```\n\n{task}"
