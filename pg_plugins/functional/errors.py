"""The error that tells a diverged run from a mistake in the program."""


class NotFinite(ValueError):
    """A reward, an observation or an update was NaN or infinite. The weights are still good."""
