"""Every decision about a run, each made in one short transaction under that run's lock: a turn.

One item's way: `dispatch` makes the run and `visits` opens its step; `announce` asks for a slot; `claim` gives the
slot some branches; `count` records their outcomes; `advance` asks the completion rule and opens the next step.
"""
