"""The error that ends a run."""

from watchword.errors import WatchwordError


class BenchError(WatchwordError):
    """A figure could not be taken, or would not mean what its name says."""
