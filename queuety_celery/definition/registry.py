"""The workflows that can be started by name."""

from typing import Any

from ..errors import UnknownWorkflow
from .workflow import Definition

# Two definitions under one name are kept, so that a system check can report them without stopping the site.
_definitions: dict[str, list[Definition]] = {}
_forms: dict[str, Any] = {}  # Django's, of which nothing else here knows


def register(definition: Definition, form: Any = None) -> None:
    if form is not None:
        _forms[definition.name] = form
    same_name = _definitions.setdefault(definition.name, [])
    if definition not in same_name:
        same_name.append(definition)


def registered() -> dict[str, list[Definition]]:
    return {name: list(definitions) for name, definitions in sorted(_definitions.items())}


def forms() -> dict[str, Any]:
    """By the name of each workflow that has one."""
    return {name: form for name, form in sorted(_forms.items()) if name in _definitions}


def lookup(name: str) -> Definition:
    found = _definitions.get(name, []) if isinstance(name, str) else []
    if len(found) > 1:
        raise UnknownWorkflow(f"{len(found)} different workflows are registered as {name!r}. Rename all but one.")
    if not found:
        known = f"The registered ones are: {', '.join(sorted(_definitions))}." if _definitions else "None is."
        raise UnknownWorkflow(
            f"No workflow is registered as {name!r}. {known} Call .register() in an installed app's workflows.py."
        )
    return found[0]
