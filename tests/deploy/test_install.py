"""The distribution holds all that serving needs, and leans on nothing in the checkout."""

import site
import subprocess
import sys
import venv
from pathlib import Path

from servers import running

ROOT = Path(__file__).parents[2]


def test_a_wheel_serves_from_outside_the_checkout(tmp_path, tiny):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel], check=True
    )
    # This lends it the dependencies, but not the editable install: .pth files in a lent folder are not read.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))

    found = subprocess.check_output([python, "-c", "import ropeway; print(*ropeway.__path__)"], cwd=tmp_path, text=True)
    with running("serve", tiny, "--device=cpu", command=[tmp_path / "venv/bin/ropeway"], cwd=tmp_path) as server:
        assert len(server.generate(max_tokens=5, ignore_eos=True).tokens) == 5
    assert found.split() == [str(packages / "ropeway")]
    assert (packages / "ropeway/protos/inference.proto").exists()
