"""Every decision about a run, each made in one short transaction under that run's lock.

`Engine.decide` is one round of it: `counting` adds up what slots have reported, `steering` acts on what the run has
been told, `flow` closes and opens steps, and `supply` hands out what is next. Between rounds, slots need no lock.
"""
