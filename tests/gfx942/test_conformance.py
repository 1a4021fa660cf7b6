"""The shared conformance suite, on the simulated GPU."""

from dataclasses import replace

import pytest

from tests.test_conformance import *  # noqa: F403

pytestmark = [pytest.mark.gfx942, pytest.mark.usefixtures("gpu"), pytest.mark.parametrize("backend", ["hip"])]

# The interpreter would take a minute over these, and they cannot fail in it: it has no short accumulator,
# and runs waves in one order. The kernels' bits cannot depend on that order, as it knows no atomic opcode.
del test_long_sums_are_promoted, test_runs_give_the_same_bits  # noqa: F821


@pytest.fixture
def device(device):
    """With few compute units, these small problems get large tiles as well as small ones."""
    return replace(device, processors=4)
