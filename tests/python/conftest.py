import os
import shutil

import pytest

from programs import FASHION_MNIST, cuda_tool

# What a marked test needs, and not every machine has.
NEEDS = {
    "cuda": (lambda: cuda_tool("ptxas"), "the build found no CUDA toolkit"),
    "chromium": (lambda: shutil.which("chromium"), "Chromium is not installed"),
    "fashion_mnist": (FASHION_MNIST.exists, f"there is no {FASHION_MNIST}"),
}


def pytest_runtest_setup(item):
    for marker, (is_present, reason) in NEEDS.items():
        if not item.get_closest_marker(marker) or is_present():
            continue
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
