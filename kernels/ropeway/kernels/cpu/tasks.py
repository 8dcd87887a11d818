"""How a launch is cut into tasks. A cut never falls inside a sum, so it changes no bit."""

from ropeway.kernels.cpu.native import inline

STRETCH = 1024  # The columns in one task of a kernel that treats each column alone.


def stretches(width: int, length: int = STRETCH) -> int:
    """Return the number of tasks for each row."""
    return -(-width // length)


@inline
def stretch_of(task: int, width: int, length: int) -> tuple[int, int, int]:
    """Return the task's row, its first column and its number of columns."""
    row, number = divmod(task, -(-width // length))
    return row, number * length, min(length, width - number * length)


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return where one of so many even parts starts and ends."""
    return count * part // parts, count * (part + 1) // parts


@inline
def aligned_share(count: int, part: int, parts: int, unit: int) -> tuple[int, int]:
    """Return where a part starts, which is at a multiple of `unit`, and its length, which may be 0."""
    first, end = share(-(-count // unit), part, parts)
    return first * unit, min(end * unit, count) - first * unit
