"""A rollout on its way from the collector to an update."""
