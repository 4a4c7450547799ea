"""Loading the definition that a run was dispatched with, and applying the options that have been changed since."""

import json

from cachetools import LRUCache

from .. import threads
from ..errors import UnreadableRun
from ..records import Run
from ..store import Reader
from .overrides import applied
from .workflow import Definition

_definitions: LRUCache[str, Definition] = LRUCache(256)
_overridden: LRUCache[tuple[str, str, str], Definition] = LRUCache(256)
_definitions_lock = threads.new_lock()


def definition_of(run: Run, reader: Reader) -> Definition:
    if run.overrides is None:
        return _root_definition_of(run, reader).descend(run.path)
    key = (run.definition, run.path, run.overrides)
    with _definitions_lock:
        definition = _overridden.get(key)
    if definition is None:
        dispatched = _root_definition_of(run, reader).descend(run.path)
        try:
            definition = applied(dispatched, json.loads(run.overrides))
        except (ValueError, TypeError, AttributeError) as error:
            raise UnreadableRun(f"Its changed options cannot be read ({type(error).__name__}: {error}).") from error
        with _definitions_lock:
            _overridden[key] = definition
    return definition


def _root_definition_of(run: Run, reader: Reader) -> Definition:
    with _definitions_lock:
        root = _definitions.get(run.definition)
    if root is None:
        if not (pages := reader.pages(run.family, run.definition, 0, 1)):
            raise UnreadableRun("Its stored definition is missing.")
        root = Definition.parse(pages[0].text)
        with _definitions_lock:
            _definitions[run.definition] = root
    return root
