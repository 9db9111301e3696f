import importlib
from importlib import metadata

import pytest

from apex_adapt import integrations
from apex_adapt.integrations._require import OLDEST, require


@pytest.mark.parametrize("name", OLDEST)
def test_a_missing_framework_is_named_with_the_remedy(name, monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    with pytest.raises(ImportError, match=f"not installed. Run: pip install '{name}>="):
        getattr(integrations, name)


def test_an_old_framework_is_refused_and_a_later_one_is_not(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "1.9.5")
    with pytest.raises(ImportError, match=r"needs lightning 2\.2 or later, but 1\.9\.5 is"):
        importlib.import_module("apex_adapt.integrations.lightning")
    monkeypatch.setattr(metadata, "version", lambda _: "2.10.0.dev0")
    require("lightning")
