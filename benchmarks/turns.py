"""Two benchmark processes that take turns, so that a slow spell of the machine falls on both alike."""

import os
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from .revision import start_module

# Taken out of the environment, since the processes that a benchmark starts do not inherit the pipes.
_PIPES = [int(number) for number in os.environ.pop("BENCHMARK_TURNS", "").split()]
_has_turn = bool(_PIPES and _PIPES.pop())


def pass_turn() -> None:
    """Let the other process go on until it does the same. Call it only while this one's workers are idle."""
    global _has_turn
    if _PIPES:
        if _has_turn:
            with suppress(BrokenPipeError):
                os.write(_PIPES[1], b".")
        os.read(_PIPES[0], 1)  # which returns at once if the other has ended
        _has_turn = True


def run_in_turns(first: tuple[Path, list[str]], second: tuple[Path, list[str]]) -> list[subprocess.CompletedProcess]:
    """Each is a tree, and a module with its arguments. Their output is kept until both have ended."""
    (first_waits, wakes_first), (second_waits, wakes_second) = os.pipe(), os.pipe()
    started = []
    with ExitStack() as stack:
        for (tree, command), pipes in ((first, (first_waits, wakes_second)), (second, (second_waits, wakes_first))):
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            turns = {"BENCHMARK_TURNS": f"{pipes[0]} {pipes[1]} {int(not started)}"}
            started.append((start_module(tree, *command, environment=turns, stdout=output, pass_fds=pipes), output))
            for pipe in pipes:
                os.close(pipe)
        ended = []
        for process, output in started:
            process.wait()
            output.seek(0)
            ended.append(subprocess.CompletedProcess(process.args, process.returncode, output.read()))
    return ended
