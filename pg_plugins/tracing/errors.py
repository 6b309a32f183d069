"""The ways in which a recording or a replay gives up."""


class Untraceable(BaseException):
    """A replay could differ from the function, or would not be faster. The message says why.

    It is not an `Exception`, so that the code being recorded does not catch it by accident.
    """


class NeedsIsland(Untraceable):
    """This code cannot be replayed, but the rest may be if the call around it really runs."""


class TooSmall(Untraceable):
    """The function has so few operators that a replay would gain nothing."""


class Deviation(Exception):
    """A replay has met something that its recording did not, so the function must take over."""


class FailedCheck(Deviation):
    """A branch such as `if x.isfinite().all()` has gone otherwise than in the recording."""
