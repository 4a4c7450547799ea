"""Loading the definition that a run was dispatched with."""

from cachetools import LRUCache

from .. import threads
from ..errors import UnreadableRun
from ..records import Run
from ..store import Reader
from .workflow import Definition

_definitions: LRUCache[str, Definition] = LRUCache(256)
_definitions_lock = threads.new_lock()


def definition_of(run: Run, reader: Reader) -> Definition:
    return root_definition_of(run, reader).descend(run.path)


def root_definition_of(run: Run, reader: Reader) -> Definition:
    with _definitions_lock:
        root = _definitions.get(run.definition)
    if root is None:
        if not (pages := reader.pages(run.family, run.definition, 0, 1)):
            raise UnreadableRun("Its stored definition is missing.")
        root = Definition.parse(pages[0].text)
        with _definitions_lock:
            _definitions[run.definition] = root
    return root
