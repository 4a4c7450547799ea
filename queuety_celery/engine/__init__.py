"""Every decision about a run, each made in one short transaction under that run's lock.

One item's way: `dispatch` makes the run and `steps` opens its step. `ranges` cuts the items into ranges, and `supply`
offers some and has wake-ups sent. Slots then take and report ranges without the lock. From time to time `outcomes`
counts the reports, and `advance` asks the completion rule and opens the next step.
"""
