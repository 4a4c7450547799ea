"""The values that cross between the engine, the store and the workers. Times are the database's, in seconds.

Users' values stay out of reprs, because error trackers record the repr of every local variable.
"""
