"""Other sets of devices than the `device` fixture's own."""

import pytest

real_devices = pytest.mark.parametrize("device", ["native", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
"""For what lies above the kernels, where the slow interpreter would add nothing."""

many_compilations = pytest.mark.parametrize(
    "device", ["native", "interpreter", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.large])], indirect=True
)
"""For a sweep of sizes or types. A GPU compiles kernels for each, which `make gpu-check` has no time for."""
