"""Whose tests we run, and what we expect of them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Suite:
    algorithms: tuple[str, ...]  # The classes that ours replace.
    least_cases: int  # With fewer, the swap or the selection has stopped working.
    # Tests that assert what we change on purpose, each with a pattern for the way it must fail.
    # docs/moving-from-sb3.md gives the reasons.
    exceptions: dict[str, str] = field(default_factory=dict)


SUITES = {
    "stable_baselines3": Suite(
        ("PPO", "A2C"),
        least_cases=200,
        exceptions={
            "test_dict_nested": "DID NOT RAISE",
            "test_multidim_binary_not_supported": "DID NOT RAISE",
            "test_save_load_backward_compatible": "has no attribute '__name__'",
            "test_load_invalid_object": "DID NOT WARN",
        },
    ),
    "sb3_contrib": Suite(("TRPO", "MaskablePPO", "RecurrentPPO"), least_cases=66),
}
