"""The commands that wrote the files in tests/released/files. Tests run them again, to compare what they write now."""

import json
from contextlib import contextmanager
from pathlib import Path

from servers import launched, running

# Each release has a folder, named for its commit. The last one's surface includes those of the others.
RELEASES = [Path(__file__).parents[1] / "released/files" / commit for commit in ("399beb1", "774c7d6")]
FILES = RELEASES[-1]

_LOAD = "--prompt-median 8 --output-median 4 --sigma 0 --limit-total-ms 60000"
WRITERS = {
    "loadtest.json": f"loadtest {_LOAD} --rows 3 --clients 2 --repeats 1 --seed 1 --min-token-id 1 --max-token-id 200"
    " --target {address} --json loadtest.json",
    "simulation.json": f"simulate {_LOAD} --rows 3 --rate 50 --tenant-mix a,b --json simulation.json",
    "sweep.json": f"sweep {_LOAD} --rows 2 --vary clients=1,2 --json sweep.json -- simulate",
    # No rate can meet this limit, so the search ends after one trial and the file stays small.
    "capacity.json": "sweep --prompt-median 8 --output-median 2 --sigma 0 --limit-total-ms 0.001 --find-rate"
    " --rate 80 --wanted-rate 9 --trial-seconds 0.1 --json capacity.json -- simulate --model 135m",
    "batch-results.jsonl": "batch {files}/batch-rows.jsonl --target {address} --seed 1 --out batch-results.jsonl",
    # One row is refused, so that the file has an error record.
    "openai-batch-results.jsonl": "batch {files}/openai-batch-rows.jsonl --target {address} --seed 1"
    " --out openai-batch-results.jsonl",
}
EXIT_STATUSES = dict.fromkeys(WRITERS, 0) | {"capacity.json": 1, "openai-batch-results.jsonl": 1}


def recorded(part, files=FILES):
    """The release's facts about each name in one part of its public surface."""
    lines = map(json.loads, (files / "surface.jsonl").read_text().splitlines())
    return {name: facts for its_part, name, facts in lines if its_part == part}


def arguments_for(name, server, files=FILES):
    """The arguments with which `ropeway` writes the file of that name, in its working directory."""
    return [word.format(address=server.address, files=files) for word in WRITERS[name].split()]


@contextmanager
def serving(model, folder):
    """Runs `ropeway serve` under the model name tiny, which holds no path."""
    (folder / "tiny").symlink_to(model)
    flags = ["--device=cpu", "--threads=1", "--kv-cache-tokens=1024", f"--tenants={FILES / 'tenants.toml'}"]
    with running("serve", "tiny", *flags, cwd=folder) as server:
        yield server


def lone_worker(model, folder):
    """Runs `ropeway worker`. Its HTTP port opens before it imports torch, so nothing waits for it to load."""
    flags = ["--device=cpu", "--http-port=0", "--listen=ipc://worker", f"--curve-keys={FILES / 'curve/worker.toml'}"]
    return launched("worker", model, *flags, cwd=folder)
