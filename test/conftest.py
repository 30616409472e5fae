import pytest

import cudalang as cl
from support import ON_GPU


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore:NumPy arguments are copied"), append=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    for marker in item.iter_markers("needs"):
        needed = cl.TargetInfo.from_arch(marker.args[0])
        if not needed.runs_on(cl.target.best_target(cl.get_compute_capability())):
            pytest.skip(f"needs {needed}")
