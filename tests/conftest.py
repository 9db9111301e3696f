import json
import os
import random
from collections import defaultdict

import pytest
import torch

import apex_adapt
from apex_adapt import amp


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow matrices")
    parser.addoption("--cases", type=int, help="run at most this many cases of each test function")


def pytest_configure(config):
    # The suites that run in another environment are started by a test, and inherit the choice.
    if config.getoption("exhaustive"):
        os.environ["APEX_ADAPT_TEST_EXHAUSTIVE"] = "1"


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    left_out = []
    if not os.environ.get("APEX_ADAPT_TEST_EXHAUSTIVE"):
        left_out += filter(is_slow, items)
    if config.getoption("cases"):
        left_out += surplus_cases(items, config.getoption("cases"))
    left_out = set(left_out)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def surplus_cases(items, limit):
    """All but a fixed sample of each function's cases."""
    by_function = defaultdict(list)
    for item in items:
        by_function[item.nodeid.partition("[")[0]].append(item)
    for name, cases in by_function.items():
        random.Random(name).shuffle(cases)
        yield from cases[limit:]


def is_slow(item):
    return item.get_closest_marker("exhaustive") or item.get_closest_marker("install")


@pytest.fixture(autouse=True)
def fresh_process_state():
    torch.manual_seed(0)
    yield
    amp.reset()
    apex_adapt.use_profile(None)


@pytest.fixture
def write_profile(tmp_path):
    def write(text, name="profile.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def profile_keys(write_profile):
    """Sets keys of the active profile, on top of those that other fixtures have set."""
    keys = {"extends": "cpu"}

    def update(**more):
        keys.update(more)
        apex_adapt.use_profile(write_profile(json.dumps(keys), "fixtures.yaml"))

    return update


@pytest.fixture(params=["cpu", "reference"])
def each_backend(request, profile_keys):
    profile_keys(extends=request.param)


@pytest.fixture(params=["separate", "gathered", "persistent"])
def combine_grad(request, profile_keys):
    """Each way of storing gradients. Its value is the argument for `amp.initialize`."""
    profile_keys(combine={"persistent": request.param == "persistent"})
    return request.param != "separate"
