import shutil
import subprocess

import pytest

from tests.training import ROOT

TOOLS = "awk basename bash cat cut dirname mkdir mktemp paste realpath rm sed sort tr"


class Machine:
    """A home folder and a PATH with no Python and no container engine, until a test adds one."""

    def __init__(self, home):
        self.home, self.bin, self.dev = home, home / "bin", home / "dev"
        self.bin.mkdir(parents=True)
        for tool in TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))

    def add(self, name, body):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def run(self, script, *args, **env):
        return subprocess.run(
            ["bash", ROOT / "scripts" / script, *args],
            env={
                "HOME": str(self.home),
                "PATH": str(self.bin),
                "APEX_ADAPT_DEV": str(self.dev),
                **env,
            },
            cwd=self.home,
            capture_output=True,
            text=True,
        )

    def refusal(self, script, *args):
        result = self.run(script, *args)
        assert result.returncode == 2, result.stdout + result.stderr
        return result.stderr


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "my home")
