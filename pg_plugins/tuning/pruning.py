"""Warns of a pruner that its settings would keep from ever stopping a trial."""

import math
import warnings

from optuna import pruners


def warn_if_idle(
    pruner: pruners.BasePruner, reports: int, source: str, trials: float = math.inf
) -> None:
    """`reports` is how many values a whole trial reports, and `source` names what sets that."""
    first_report, first_trial = earliest_pruning(pruner)
    if first_report == math.inf:
        cause = "its own options rule that out"
    elif first_report >= reports:  # Nothing is pruned at the last report.
        cause = f"{source} must be at least {first_report + 1}, not {reports}"
    elif first_trial > trials:
        cause = f"trials must be at least {first_trial}, not {trials}"
    else:
        return
    warnings.warn(f"{type(pruner).__name__} can never prune a trial: {cause}", stacklevel=3)


def earliest_pruning(pruner: pruners.BasePruner) -> tuple[float, int]:
    """The first report and the first trial, counted from 1, at which the pruner could say stop.

    Nothing is known of the user's own pruners, and `NopPruner` is idle on purpose, so those pass.
    """
    kind, options = type(pruner), vars(pruner)
    if kind in (pruners.MedianPruner, pruners.PercentilePruner):
        peers = max(options["_n_startup_trials"], options["_n_min_trials"])
        return max(options["_n_warmup_steps"], 1), peers + 1
    if kind is pruners.ThresholdPruner:
        return max(options["_n_warmup_steps"], 1), 1
    if kind in (pruners.SuccessiveHalvingPruner, pruners.HyperbandPruner):
        rung, most = options["_min_resource"] or 1, options.get("_max_resource", "auto")
        rung *= options["_reduction_factor"] ** options.get("_min_early_stopping_rate", 0)
        has_brackets = most == "auto" or most >= rung
        # A pruner that is left to work out its resources spends a whole trial on that.
        measures = options["_min_resource"] is None or options.get("_max_resource") == "auto"
        peers = 0 if options["_bootstrap_count"] else 1 + measures
        return rung if has_brackets else math.inf, peers + 1
    if kind is pruners.WilcoxonPruner:
        # A trial that loses all of n pairs has a p-value of 2^-n, and none has a lower one.
        threshold = options["_p_threshold"]
        pairs = math.floor(-math.log2(threshold)) + 1 if threshold else math.inf
        return max(pairs, options["_n_startup_steps"], 2), 2
    if kind is pruners.PatientPruner:
        inner = options["_wrapped_pruner"]
        report, trial = (1, 1) if inner is None else earliest_pruning(inner)
        return max(report, options["_patience"] + 2), trial
    return 0, 0
