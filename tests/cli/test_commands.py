import dataclasses
import json
import re

import jsonschema
import pytest
import yaml

from apex_adapt._bench import update
from apex_adapt.dispatch._profile import load_profile
from apex_adapt.dispatch._registry import shipped_profiles
from apex_adapt_cli import main
from tests.training import ROOT

SCHEMA = json.loads((ROOT / "docs/profile.schema.json").read_text())
PROFILES = [*shipped_profiles(), str(ROOT / "tests/fixtures/profile_v1.yaml")]


def test_the_list_says_what_fits_and_what_is_active(capsys):
    assert main(["profiles"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"^cpu +fits$", output, re.MULTILINE)
    assert "Active: " in output


@pytest.mark.parametrize("name", PROFILES)
def test_a_shown_profile_stands_alone_and_fits_the_schema(name, capsys, write_profile):
    assert main(["profiles", "show", name]) == 0
    shown = capsys.readouterr().out
    assert "extends" not in shown
    assert dataclasses.replace(load_profile(write_profile(shown)), name=name) == load_profile(name)
    jsonschema.validate(yaml.safe_load(shown), SCHEMA)


def test_validate_reports_every_file(capsys, write_profile):
    bad = write_profile("strict: maybe")
    assert main(["profiles", "validate", str(bad), "cpu", "absent.yaml"]) == 1
    out, err = capsys.readouterr()
    assert out == "cpu: valid\n"
    assert f"{bad}:1: strict" in err
    assert "'absent.yaml' is neither" in err


def test_the_published_schema_is_current(capsys):
    """If this fails, run `apex-adapt profiles schema > docs/profile.schema.json`."""
    main(["profiles", "schema"])
    assert json.loads(capsys.readouterr().out) == SCHEMA


@pytest.mark.parametrize(
    "text",
    ["strikt: true", "half_dtype: int8", "loss_scale: {window: 0.5}", "ops: {adamw: cpu}"],
)
def test_the_schema_refuses_what_the_loader_refuses(text, write_profile):
    assert main(["profiles", "validate", str(write_profile(text))]) == 1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


def test_bench_compares_each_level_with_stock(capsys, monkeypatch):
    monkeypatch.setattr(update, "SMALL_TENSORS", [(8,)] * 3)
    assert main(["bench", "--quick", "--profile", "reference"]) == 0
    output = capsys.readouterr().out
    assert "profile      reference" in output
    assert re.findall(r"(O\d): Stock \(ms\) [\d.]+, Default \(x\) [\d.]+", output) == ["O1", "O2"]
    assert main(["bench", "--profile", "nothing"]) == 1


def test_bench_shows_the_bytes_that_each_storage_holds(capsys, monkeypatch):
    monkeypatch.setattr(update, "SMALL_TENSORS", [(8,)])
    monkeypatch.setattr(update, "DISTILGPT2", [(32, 256)])
    assert main(["bench"]) == 0
    held = re.findall(r"bf16, .*Bytes per parameter ([\d.]+)", capsys.readouterr().out)
    assert held == ["20.0", "16.0", "10.0", "7.03"]
