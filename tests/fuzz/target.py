"""Running a property: on a few fixed examples, or on fresh ones for WATCHWORD_FUZZ_SECONDS."""

import os
import time
from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SECONDS = float(os.environ.get("WATCHWORD_FUZZ_SECONDS", 0))
_BATCH = 500


def target(*strategies, examples, ends, always=()):
    """The property returns how its input ended. Each of `ends` must be met, so that it cannot pass by doing nothing.

    `always` holds the arguments of cases that are not left to chance.
    """

    def decorate(check):
        def test():
            reached = Counter(check(*case) for case in always)

            @settings(
                max_examples=_BATCH if SECONDS else examples,
                derandomize=not SECONDS,
                database=None,
                deadline=None,
                suppress_health_check=[HealthCheck.too_slow],
            )
            @given(case=st.tuples(*strategies))
            def batch(case):
                reached[check(*case)] += 1

            until = time.monotonic() + SECONDS
            batch()
            while time.monotonic() < until:
                batch()
            print(f"{check.__name__}: {reached.total()} inputs, {dict(reached)}")
            assert set(reached) >= set(ends)

        return test

    return decorate
