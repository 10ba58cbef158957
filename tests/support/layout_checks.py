"""What the property tests of layouts share."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from gluon.core.dtypes import float16, float32, float64, int8

TARGETS = ["sm_90", "gfx942", "gfx1100", "gfx1200", "gfx1250"]
DTYPES = st.sampled_from([float16, int8, float32, float64])


def seeded(examples=40):
    examples *= int(os.environ.get("GLUON_TEST_FACTOR", 1))  # for a longer search
    return settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
