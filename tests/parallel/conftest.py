"""A test that takes `rank` runs on every rank of a world of 2, or of the sizes that it is given.

APEX_ADAPT_TEST_WORLD gives every world one size, such as 1 for a machine with one GPU.
"""

import inspect
import sys

import pytest

from tests.parallel.world import ONLY_SIZE, World

collect_ignore = [] if "torch_npu" in sys.modules else ["test_on_npu.py"]


@pytest.fixture(scope="package")
def worlds(tmp_path_factory):
    running = {}

    def of_size(size):
        if size in running and not running[size].is_sound:
            running.pop(size).close()
        if size not in running:
            running[size] = World(size, tmp_path_factory.mktemp("world"))
        return running[size]

    yield of_size
    for world in running.values():
        world.close()


@pytest.fixture
def size():
    return 2


@pytest.fixture
def rank(worlds, size):
    """Here it is the world; in the test, each rank's number."""
    return worlds(ONLY_SIZE or size)


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "rank" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    arguments.pop("rank").run(pyfuncitem.function, **arguments)
    return True
