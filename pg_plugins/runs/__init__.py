"""Training runs: their settings, their folders, and the scoring of their models.

`yaml_data`, `settings` and `folder` import neither torch nor Gymnasium, so that the command line
can refuse bad input at once.
"""
