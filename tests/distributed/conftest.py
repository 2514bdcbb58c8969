"""A test that takes `group` runs in each of that group's ranks, which all start with the same random numbers."""

import inspect

import pytest
from support.ranks import Ranks

_RANKS = pytest.StashKey()


@pytest.fixture(params=["2 ranks", "4 ranks"])
def group(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _ranks(pytestconfig, tmp_path_factory):
    ranks = pytestconfig.stash[_RANKS] = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield
    ranks.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "group" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.config.stash[_RANKS].run(pyfuncitem.obj, arguments)
    return True
