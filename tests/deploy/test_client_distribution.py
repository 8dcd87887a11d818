"""The client's own distribution holds the client and the public API, and needs only what it declares."""

import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from fake_fleet import scripted
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
API = "__init__.py caller_tls.py image_urls.py inference.proto inference_pb2.py inference_pb2.pyi inference_pb2_grpc.py"
API += " py.typed"
MODULES = {f"ropeway/protos/{name}" for name in API.split()}
MODULES |= {f"ropeway/client/{path.name}" for path in (ROOT / "client/ropeway/client").iterdir() if path.is_file()}
PROGRAM = """
import dataclasses, importlib, pkgutil, sys
sys.path.append(sys.argv[1])
import ropeway.client, ropeway.protos

for package in ropeway.client, ropeway.protos:
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
with ropeway.client.Client(sys.argv[2]) as client:
    print([chunk.text for chunk in client.stream("hi")])
    print(client.parse("hi", dataclasses.make_dataclass("Peak", [("metres", int)])))
"""


def build(source, kind, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", folder], cwd=source, check=True)
    [built] = folder.iterdir()
    return built


def modules_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def needed_by(requirements):
    """Yields the installed distributions that pip would install for these."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            yield distribution
            yield from needed_by(distribution.requires or [])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT / "client", "wheel", tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_the_client_and_the_public_api_alone(wheel):
    assert modules_in(wheel).keys() == MODULES


def test_the_sdist_builds_the_same_wheel_outside_the_checkout(wheel, tmp_path):
    with tarfile.open(build(ROOT / "client", "sdist", tmp_path / "sdist")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
        archive.extractall(tmp_path / "source", filter="data")
    [source] = (tmp_path / "source").iterdir()

    assert names - {".gitignore"} == MODULES | {"PKG-INFO", "README.md", "hatch_build.py", "pyproject.toml"}
    assert modules_in(build(source, "wheel", tmp_path / "wheel")) == modules_in(wheel)


def test_it_streams_and_parses_with_only_its_dependencies_which_take_under_50_mb(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    files = {file: file.locate() for each in needed_by(PROJECT["dependencies"]) for file in each.files}
    files = {name: path for name, path in files.items() if path.exists() and ".." not in name.parts}
    for name, path in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(path)
    answer = [
        {"token_ids": [1], "text": '{"metres": '},
        {"index": 1, "token_ids": [2], "text": "8849}", "finish": {"reason": "FINISH_REASON_EOS"}},
    ]

    with scripted(answer, answer) as server:
        # With -S and -I, Python sees only its own library.
        printed = subprocess.check_output([sys.executable, "-SIc", PROGRAM, tmp_path, server.address], text=True)

    assert printed.splitlines() == [str([each["text"] for each in answer]), "Peak(metres=8849)"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 50e6


def test_its_version_is_the_servers_and_it_needs_nothing_newer():
    server = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(each.split(">=") for each in server["dependencies"] if ">=" in each)

    assert (PROJECT["version"], PROJECT["requires-python"]) == (server["version"], server["requires-python"])
    assert all(floors[each.name] in each.specifier for each in map(Requirement, PROJECT["dependencies"]))
