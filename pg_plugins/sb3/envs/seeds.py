"""Seeds that fit a 32-bit signed int, which is all that ALE and many other simulators take."""

SEED_LIMIT = 2**31


def fitting_seed(seed: int, count: int) -> int:
    """The first of `count` seeds in a row that all fit. It is `seed` itself if they do."""
    return int(seed) % (SEED_LIMIT - count + 1)
