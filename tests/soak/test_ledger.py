import pytest

from soak.cluster import ALLOWED
from soak.ledger import Failure, Finding, Harm, Ledger, Window

INSIDE, OUTSIDE = ALLOWED[:2]


@pytest.mark.parametrize(
    ("harm", "route", "times", "connecting", "excused"),
    [
        (Harm.CONNECTIONS, INSIDE, (1, 25, 26), False, True),
        (Harm.CONNECTIONS, OUTSIDE, (1, 15, 16), False, False),
        (Harm.CONNECTIONS, INSIDE, (21, 21, 22), True, False),
        (Harm.CONNECTIONS, INSIDE, (1, 8, 9), False, False),
        (Harm.STEPS, INSIDE, (1, 19, 29), False, True),
        (Harm.STEPS, INSIDE, (1, 25, 26), False, False),
        (Harm.CONNECTS, INSIDE, (15, 15, 25), True, True),
        (Harm.CONNECTS, INSIDE, (1, 15, 16), False, False),
    ],
)
def test_a_window_excuses_only_its_own_harm(harm, route, times, connecting, excused):
    ledger = Ledger()
    ledger.windows.append(Window("fault", harm, [INSIDE], start=10, end=20))
    ledger.fail(Failure(route, "reset", *times, connecting))
    assert (ledger.excused["fault"], ledger.findings[Finding.FAILED]) == (excused, not excused)
