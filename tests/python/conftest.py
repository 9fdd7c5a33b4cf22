import os

import pytest

from programs import cuda_tool


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and cuda_tool("ptxas") is None:
        reason = "the build found no CUDA toolkit"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
