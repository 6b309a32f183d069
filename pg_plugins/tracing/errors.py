"""The one way in which tracing gives up."""


class Untraceable(Exception):
    """A replay could differ from the function, or would not be faster. The message says why."""
