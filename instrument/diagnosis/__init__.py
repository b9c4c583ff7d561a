"""Why the loop waits and what would help.

`measuring` turns totals into plain numbers. `accounts`, `model`, `changes` and `trends` reason
about them, with no clock and no profile. `verdict` decides whether a loop is starved, `results`
gathers the answers, and `wording` and `report` put them in words.
"""
