"""Faults that a test can switch on inside its workers. `sabotage` is the workers' side."""

from enum import StrEnum, auto

# The arguments that make a worker obey these switches.
SABOTAGED = ("--include", "tests.support.sabotage")


class Fault(StrEnum):
    # These last until they are switched off.
    DOUBLE_MESSAGES = auto()
    DROP_MESSAGES = auto()
    LOSE_ACKNOWLEDGEMENTS = auto()  # many commits go through, but their connections report an error
    SLOW_CONNECTIONS = auto()  # as to a distant database
    OFFERS_LOCKED_AT_FIRST = auto()  # as while another slot cuts them again, for the first try of each task
    NO_TOKEN_CHECK = auto()
    # These strike one process, and switch themselves off.
    DIE_BEFORE_PUBLISHING = auto()
    DIE_WITHIN_GROUP = auto()
    FREEZE_HOLDING_LOCK = auto()


class Switches:
    def __init__(self, directory):
        self._directory = directory

    def turn_on(self, fault):
        (self._directory / f"fault-{fault}").touch()

    def turn_off(self, fault):
        """Whether it was on. Of several processes that race, only one is told so."""
        try:
            (self._directory / f"fault-{fault}").unlink()
        except FileNotFoundError:
            return False
        return True

    def is_on(self, fault):
        return (self._directory / f"fault-{fault}").exists()

    def note_strike(self, fault):
        with (self._directory / f"strikes-{fault}").open("ab") as tally:
            tally.write(b".")

    def strikes(self, fault):
        tally = self._directory / f"strikes-{fault}"
        return tally.stat().st_size if tally.exists() else 0
