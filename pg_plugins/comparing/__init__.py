"""Compares training runs across their seeds.

`runs` reads their folders, with `curves` for the CSV files. `groups` joins the runs that differ
only in their seed. `tables`, `figures` and `report` show the result.
"""
