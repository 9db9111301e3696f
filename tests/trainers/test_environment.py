import importlib.metadata

from tests.training import ROOT


def test_the_pinned_releases_hide_those_of_the_borrowed_environment():
    lines = (ROOT / ".ci/trainers.txt").read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if "==" in line)
    assert {name: importlib.metadata.version(name) for name in pins} == pins
