"""The two ways in which waiting for other ranks ends early."""

from graphshard.errors import RunError


class StalledError(RunError):
    """A collective ran past the timeout."""


class PeerError(RunError):
    """A collective was cut off, because another rank failed."""
