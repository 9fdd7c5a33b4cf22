import os

import pytest

from programs import cuda_tool


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and cuda_tool("ptxas") is None:
        reason = "the build found no CUDA toolkit"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def plan_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, and lets them share their plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADPLAN_CACHE_DIR", str(tmp_path_factory.mktemp("plans")))
        patch.setenv("GRADPLAN_PTXAS", "")  # a cubin takes time, and the simulator has no use for it
        yield
