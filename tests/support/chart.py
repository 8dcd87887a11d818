"""Renders the Helm chart with the real helm, and reads the image's settings."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import yaml
from programs import program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/ropeway"
IMAGE = {"image": {"repository": "registry.example/ropeway"}}
SECRETS = {"tls": "tls", "apiKeys": "keys", "clientCA": "clients", "curve": "curve", "hfToken": "hub"}


class Refused(Exception):
    pass


def helm(*arguments, values):
    """`values` outrank any file among the arguments."""
    command = [program("helm"), *arguments, "--values=-"]
    done = subprocess.run(command, input=json.dumps(IMAGE | values), text=True, capture_output=True)
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout


def render(*arguments, release="ropeway", **values):
    """The objects, by kind and name."""
    text = helm("template", release, CHART, "--namespace=llm", "--kube-version=1.34.0", *arguments, values=values)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def pod_of(objects, role):
    return objects["Deployment", f"ropeway-{role}"]["spec"]["template"]


def instruction(name):
    """What follows the Dockerfile's last instruction of that name."""
    return re.findall(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), re.M)[-1]


def image_environment():
    return dict(each.split("=", 1) for each in shlex.split(instruction("ENV")))
