"""Loading the definition that a run was dispatched with, and applying the options that have been changed since."""

import json

from cachetools import LRUCache, cached

from .. import threads
from ..errors import UnreadableRun
from ..records import Run
from ..store import Reader
from .overrides import applied
from .workflow import Definition


@cached(LRUCache(256), key=lambda run, reader: (run.definition, run.path, run.overrides), lock=threads.new_lock())
def definition_of(run: Run, reader: Reader) -> Definition:
    if not (pages := reader.pages(run.family, run.definition, 0, 1)):
        raise UnreadableRun("Its stored definition is missing.")
    dispatched = Definition.parse(pages[0].text).descend(run.path)
    try:
        return applied(dispatched, json.loads(run.overrides or "{}"))
    except (ValueError, TypeError, AttributeError) as error:
        raise UnreadableRun(f"Its changed options cannot be read ({type(error).__name__}: {error}).") from error
