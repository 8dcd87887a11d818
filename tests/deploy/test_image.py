"""What can be checked of the image and the Compose files without a build. built_image.py has the rest."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
import yaml
from chart import CHART, DEPLOY, instruction
from install_packages import unpinned
from pods import CACHE, container
from programs import program
from servers import free_port

ROOT = DEPLOY.parent


def compose(*names, **environment):
    command = [program("docker-compose"), *(f"--file={DEPLOY / name}" for name in names), "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env={"PATH": os.environ["PATH"]} | environment))


def test_the_dockerfile_passes_hadolint():
    subprocess.run([program("hadolint"), DEPLOY / "Dockerfile"], check=True)


def test_the_build_context_holds_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {project["project"]["readme"], *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}

    assert needed <= {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}


def test_the_image_gets_the_wheel_and_no_folder_of_the_checkout():
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    copies = [line.split()[1:-1] for line in last_stage.splitlines() if line.startswith(("COPY ", "ADD "))]
    from_the_checkout = [source for sources in copies if not sources[0].startswith("--from=") for source in sources]

    assert from_the_checkout == ["pyproject.toml", "deploy/constraints.txt", "deploy/install_packages.py"]


def test_a_package_with_no_pin_or_another_version_is_found(tmp_path):
    for name, version in ("Py_YAML", "6.0"), ("torch", "2.0+cpu"), ("numpy", "2.0.1"), ("stray", "1"):
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    found = unpinned(metadata.distributions(path=[str(tmp_path)]), "numpy==2.0\npy-yaml==6.0\ntorch==2.0\n")

    assert found == ["numpy==2.0.1", "stray==1"]


def test_the_chart_runs_as_the_images_user_and_carries_the_packages_version():
    user = yaml.safe_load((CHART / "values.yaml").read_text())["podSecurityContext"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    assert instruction("USER") == f"{user['runAsUser']}:{user['runAsGroup']}"
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("more", [[], ["compose.gpu.yaml"]], ids=["cpu", "gpu"])
def test_compose_publishes_on_loopback_only_and_builds_for_its_device(more):
    services = compose("compose.yaml", *more)["services"]

    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert services["ropeway"]["build"]["args"]["TORCH_INDEX_URL"].endswith("/cpu") == (not more)
    assert ("gpu" in json.dumps(services["ropeway"].get("deploy"))) == bool(more)


def test_composes_prometheus_accepts_its_files(tmp_path):
    project = compose("compose.yaml")
    for mount in project["services"]["prometheus"]["configs"]:
        source = project["configs"][mount["source"]]
        text = source.get("content") or (DEPLOY / source["file"]).read_text()
        (tmp_path / os.path.basename(mount["target"])).write_text(text)

    subprocess.run([program("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)


def test_composes_command_passes_its_health_check(tiny, tmp_path):
    service = compose("compose.yaml", ROPEWAY_MODEL="/model")["services"]["ropeway"]
    environment = {name: value for name, value in service["environment"].items() if value} | {"ROPEWAY_DEVICE": "cpu"}
    mounts = {"/model": tiny, service["volumes"][0]["target"]: CACHE, service["tmpfs"][0]: tmp_path}

    with container(service["command"], environment, mounts) as server:
        server.connect()
        with server.channel:
            assert len(server.generate(max_tokens=5, ignore_eos=True).tokens) == 5
        _, _, *check = (each.replace("127.0.0.1", server.ip) for each in service["healthcheck"]["test"])
        subprocess.run([sys.executable, *check], env={"http_proxy": f"http://127.0.0.1:{free_port()}"}, check=True)
