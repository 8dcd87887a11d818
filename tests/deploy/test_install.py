"""A wheel and an install from git each hold all that serving needs, and lean on nothing in the checkout."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from servers import running

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-compile"]


def bare_environment(folder):
    """Returns the site-packages of a virtual environment that has ropeway's dependencies, but not ropeway."""
    venv.create(folder)
    [packages] = folder.glob("lib/*/site-packages")
    # The editable install stays out, because .pth files are not read in a folder that another .pth file adds.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def files_in(*packages):
    return {
        path.relative_to(package)
        for package in packages
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def check_install(packages, python):
    script = "import ropeway; print(*ropeway.__path__)"
    assert subprocess.check_output([python, "-I", "-c", script], text=True).strip() == str(packages / "ropeway")
    assert files_in(packages / "ropeway") == files_in(*ROOT.glob("*/ropeway"))


def test_a_wheel_serves_from_outside_the_checkout(tmp_path, tiny):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    packages = bare_environment(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"

    subprocess.run([*PIP, "--python", python, "install", *OFFLINE, wheel], check=True)

    check_install(packages, python)
    with running("serve", tiny, "--device=cpu", command=[tmp_path / "venv/bin/ropeway"], cwd=tmp_path) as server:
        assert len(server.generate(max_tokens=5, ignore_eos=True).tokens) == 5


def test_an_install_from_git_serves_from_outside_the_checkout(tmp_path, text_only, fake_worker):
    """Installs from a new repository of the working tree, so that uncommitted changes are tested too.

    The worker is fake, because a real one would spend half a minute compiling the same kernels as the wheel's.
    """
    repository = tmp_path / "repository"
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    git = ["git", f"--git-dir={repository / '.git'}", f"--work-tree={ROOT}", "-c", "user.name=test"]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, "-c", "user.email=", "commit", "--quiet", "--no-gpg-sign", "-m", "Test"], check=True)
    packages = bare_environment(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"

    source = f"git+{repository.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-build-isolation", "--target", packages, source], check=True)

    check_install(packages, python)
    address = f"--worker-address={fake_worker().address}"
    with running("router", text_only, address, command=[python, packages / "bin/ropeway"], cwd=tmp_path) as server:
        assert server.generate("ab", max_tokens=5).text == "ababa"


@pytest.mark.parametrize("kind", ["wheel", "sdist"])
@pytest.mark.parametrize("project", [".", "client"])
def test_a_key_that_lies_in_the_checkout_is_not_packaged(tmp_path, project, kind):
    checkout = tmp_path / "checkout"
    for name in "client", "protos", "worker":
        shutil.copytree(ROOT / name, checkout / name)
    for name in "README.md", "pyproject.toml":
        shutil.copy(ROOT / name, checkout)
    for folder in [checkout, *(path for path in checkout.rglob("*") if path.is_dir())]:
        for name in "id_rsa", ".env", "worker.key_secret", "inference.pem", "keys.toml":
            (folder / name).write_text("a planted secret")

    build = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=checkout / project, check=True)

    [built] = (tmp_path / "dist").iterdir()
    shutil.unpack_archive(built, tmp_path / "unpacked", "zip" if kind == "wheel" else "gztar")
    files = [path for path in (tmp_path / "unpacked").rglob("*") if path.is_file()]
    assert "inference.proto" in {path.name for path in files}
    assert [path for path in files if path.read_text() == "a planted secret"] == []
