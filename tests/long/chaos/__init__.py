"""Strikes real jobs with random faults, and judges what their ranks saw.

A seed gives a `script`. `rounds` plays it on processes that each run `rank`, make checked `calls`
and write to one `log`, which the `oracle` reads. `python -m tests.long.chaos` plays many.
"""
