"""Whether a workflow can be started as a trial, or as a dry run."""

from ..errors import UsageError
from .options import is_count
from .steps import Call, ForEach
from .workflow import Definition


def allows_trial(definition: Definition) -> bool:
    return any(isinstance(step, ForEach) for step in definition.steps)


def check_trial(definition: Definition, pause_after: object) -> None:
    if not is_count(pause_after):
        raise UsageError(f"pause_after is a number of items, 1 or more, not {pause_after!r:.80}.")
    if not allows_trial(definition):
        raise UsageError(f"pause_after needs a for_each, and workflow {definition.name!r} has none of its own.")


def dry_run_obstacle(definition: Definition) -> str | None:
    """Why what its handlers write could not be rolled back, if that is so."""
    for spec in definition.specs.values():
        if any(isinstance(work, Call) and not work.options.atomic for work in spec.works):
            which = f"the reducer of step {spec.name!r}" if spec.continues else f"step {spec.name!r}"
            return f"A dry run needs atomic=True on every handler, and {which} of {definition.name!r} lacks it."
    return next(filter(None, map(dry_run_obstacle, definition.children)), None)
