"""The sweep of the public calls. Each program is a table of cases, which `trials.Rank` runs."""
