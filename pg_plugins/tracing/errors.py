"""The ways in which a recording or a replay gives up."""


class Untraceable(BaseException):
    """A replay could differ from the function, or would not be faster. The message says why.

    It ends a recording at once. No `except Exception` in the code that it passes through takes it.
    """


class NeedsIsland(Untraceable):
    """The function may yet be traced if a call around this point becomes an island."""


class Deviation(Exception):
    """A replay has met something that its recording did not, and the function must take over."""


class FailedCheck(Deviation):
    """Known code has asked whether its data is sound, and got an answer that is not the usual."""
