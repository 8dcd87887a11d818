"""Records the files that a release writes, and its public surface, in the last folder of `RELEASES`.

    python tests/released/record.py CHECKOUT_OF_THE_RELEASE

The config, tenants, adapters and batch rows there are inputs, written by hand. The keys guard nothing.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SUPPORT = Path(__file__).resolve().parents[1] / "support"


def ropeway(*arguments, cwd, status=0):
    done = subprocess.run([sys.executable, "-P", "-m", "ropeway.cli", *arguments], cwd=cwd, stdout=subprocess.PIPE)
    assert done.returncode == status, arguments
    return done.stdout.decode()


def record(release, scratch):
    import public_surface
    from checkpoints import save_llama
    from programs import program
    from released_commands import EXIT_STATUSES, FILES, WRITERS, arguments_for, lone_worker, serving

    assert Path(public_surface.client.__file__).is_relative_to(release)
    (FILES / "api-keys.toml").unlink(missing_ok=True)
    keys = {name: ropeway("api-key", name, "--api-keys=api-keys.toml", cwd=FILES).strip() for name in ("chat", "bulk")}
    (FILES / "api-keys-printed.json").write_text(json.dumps(keys, indent=2) + "\n")
    shutil.rmtree(FILES / "curve", ignore_errors=True)
    ropeway("curve-keys", "curve", cwd=FILES)
    ropeway("selftest", "--device=cpu", "--step=rowwise", "--step=host", cwd=scratch)
    shutil.copy(scratch / "selftest.json", FILES / "selftest-report.json")

    model = scratch / "model"
    save_llama(model)
    with serving(model, scratch) as server, lone_worker(model, scratch) as worker:
        servers = public_surface.servers(server, worker)
        for name in WRITERS:
            ropeway(*arguments_for(name, server), cwd=scratch, status=EXIT_STATUSES[name])
            shutil.copy(scratch / name, FILES)

    subprocess.run([program("helm"), "package", release / "deploy/helm/ropeway", "--destination", FILES], check=True)
    manual = "".join(page.read_text() for page in [release / "README.md", *release.glob("docs/**/*.md")])
    surface = {
        "commands": public_surface.commands(),
        "modules": public_surface.modules(sorted(set(re.findall(r"python -m (ropeway[\w.]*\w)", manual)))),
        "client": public_surface.python_client(),
        "grpc": public_surface.grpc_api(),
        "helm": public_surface.helm_values(release / "deploy/helm/ropeway"),
        "keys read": public_surface.keys_read([FILES / name for name in WRITERS if name.endswith(".json")]),
        "servers": servers,
    }
    lines = [json.dumps([part, name, facts]) for part, names in surface.items() for name, facts in names.items()]
    (FILES / "surface.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    packages = [str(package.parent) for package in checkout.glob("*/ropeway")]
    os.environ["PYTHONPATH"] = os.pathsep.join(packages)
    sys.path[:0] = [*packages, str(SUPPORT)]
    with tempfile.TemporaryDirectory() as folder:
        record(checkout, Path(folder))
