"""A real file system that fills up, which only one command and its children see."""

import shutil
import subprocess

import pytest


def on_a_small_disk(folder, size):
    """Return the words to put before a command, for which `folder` then holds only `size` bytes."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this system allows no mount namespace")
    return words
