"""The issuer's options for the flow record."""

from datetime import timedelta
from typing import NamedTuple


class RecordSettings(NamedTuple):
    """What is recorded, for how long, and in how much room."""

    enabled: bool = True  # if not, the records that exist still expire
    events: bool = True
    retention_days: int = 30
    max_mebibytes: int = 64  # of all records together
    interval: timedelta = timedelta(seconds=10)  # the least time between the starts of two rounds

    @property
    def retention(self) -> timedelta:
        return timedelta(days=self.retention_days)
