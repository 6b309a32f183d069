"""The one way in which tracing gives up."""


class Untraceable(Exception):
    """A replay could differ from the function, or would not be faster. The message says why."""


class Deviation(Exception):
    """A check of the data came out differently in a replay, which has changed nothing so far."""
