"""Other packages' private names can change in any release, so each one that we use is listed here with its reason."""

import ast
import inspect
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

PACKAGES = ("queuety_celery", "django_queuety")

UNAVOIDABLE = {
    "_configure_connection": "How Django's pool sets a new connection's time zone and role, which a reset takes away.",
    "_db": "The only way for a queryset to tell whether `using()` has named its database.",
    "_freeze_group_tasks": "Celery's public `freeze` subscribes to every member of a group in the result backend.",
    "_should_have_exited": "billiard's record of a SIGTERM has a public name only in its newest versions.",
    "_target": "The only way from a pool process to billiard's loop, which holds the limits for each child.",
}
# These have no underscore, but are not documented either. Each is given with the module that defines it.
UNDOCUMENTED = {
    "wait_for_job": "billiard.pool",  # wrapped, to end a pool process between two tasks
    "prepare_steps": "celery.canvas",  # wrapped, to catch the first call that a chain makes
    "signature_from_request": "celery.app.task",  # wrapped, to catch a retry's message
    "executors": "asgiref.sync",  # to run an async handler's queries in its slot's thread
    "single_thread_executor": "asgiref.sync",  # for those that outlive the slot
    "closed_in_transaction": "django.db.backends.base.base",  # reset, so that a broken connection can be opened again
    "rollback_exc": "django.db.backends.base.base",  # to tell set_rollback() from a deadlock that was caught
    "errors_occurred": "django.db.backends.base.base",  # to test a connection only after an error, as Django does
}
# Public and documented, in spite of the underscore.
DOCUMENTED = {
    "_asdict": "namedtuple",
    "_field_defaults": "namedtuple",
    "_fields": "namedtuple",
    "_make": "namedtuple",
    "_replace": "namedtuple",
    "_current_frames": "sys",
    "_exit": "os",
    "_getframe": "sys",
    "_get_running_loop": "asyncio exports it, for other event loops",
    "_set_running_loop": "asyncio exports it, for other event loops",
    "_base_manager": "Django's models",
    "_default_manager": "Django's models",
    "_meta": "Django's models",
    "_state": "Django's models",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_in(tree):
    names = set()
    # Outside a dataclass, an annotation may only give the type of a base class's attribute.
    plain_classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and not node.decorator_list]
    lines = [line for node in plain_classes for line in node.body]
    only_annotated = {line.target for line in lines if isinstance(line, ast.AnnAssign) and not line.value}
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()) if node not in only_annotated:
                names.add(name)
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()) if is_self(owner):
                names.add(name)
    return names


def inherited(name, classes):
    """The names that a class of ours defines, with those of its base classes that are ours too."""
    bases = [getattr(base, "value", base) for one in classes[name] for base in one.bases]  # without type arguments
    ours = {base.id for base in bases if isinstance(base, ast.Name)} - {name}
    return set().union(*map(defined_in, classes[name]), *(inherited(base, classes) for base in ours))


def foreign_names(node, in_module, in_class):
    """A name on `self` may come from a base class of ours. On another object it is ours only within its module."""
    match node:
        case ast.Import(names=aliases):
            return [part for alias in aliases for part in alias.name.split(".") if part != "_thread"]
        case ast.ImportFrom(module=module, names=aliases, level=0) if module.partition(".")[0] not in PACKAGES:
            return [name for name in (*module.split("."), *(alias.name for alias in aliases)) if name != "_thread"]
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr" | "delattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            )
        ) if name not in DOCUMENTED and name not in (in_class if is_self(owner) else in_module):
            return [name]
    return []


def private_uses(sources):
    """The places at which each private name of another package is used."""
    trees = {path: ast.parse(source) for path, source in sources.items()}
    classes = defaultdict(list)
    for node in (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        classes[node.name].append(node)
    uses = defaultdict(list)
    for path, tree in trees.items():
        in_module = defined_in(tree)
        for statement in tree.body:
            in_class = inherited(statement.name, classes) if isinstance(statement, ast.ClassDef) else in_module
            for node in ast.walk(statement):
                for name in filter(is_private, foreign_names(node, in_module, in_class)):
                    uses[name].append(f"{path}:{node.lineno}")
    return uses


def our_sources():
    root = Path(__file__).parents[2]
    return {path.relative_to(root): path.read_text() for package in PACKAGES for path in (root / package).rglob("*.py")}


def test_the_private_names_in_use_are_those_that_are_listed():
    uses = private_uses(our_sources())
    assert {name: places for name, places in uses.items() if name not in UNAVOIDABLE} == {}, "avoid it, or list it"
    assert UNAVOIDABLE.keys() - uses.keys() == set(), "no longer used"


@pytest.mark.parametrize(("name", "module"), UNDOCUMENTED.items())
def test_an_undocumented_name_is_still_there_and_still_used(name, module):
    assert re.search(rf"\b{name}\b", inspect.getsource(import_module(module)))
    assert any(f".{name}" in source for source in our_sources().values())


@pytest.mark.parametrize(
    "source",
    [
        "import celery._hidden",
        "from celery import _hidden as shown",
        "from celery._hidden import shown",
        "app._hidden()",
        "app._hidden = 1",
        "getattr(app, '_hidden', None)",
        "class Ours(Theirs):\n def method(self): return self._hidden",
        "class Ours(Theirs):\n _hidden: str\n def method(self): return self._hidden",
        "class Other:\n _hidden = 1\nclass Ours(Theirs):\n def method(self): return self._hidden",
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert list(private_uses({"module": source})) == ["_hidden"]


def test_the_scan_passes_over_our_own_names():
    base = "class Base:\n def __init__(self): self._own = 1\n def __eq__(self, other): return other._own"
    derived = "from .base import _helper\nclass Derived(Base):\n def method(self): return self._own, self.__class__"
    assert private_uses({"base": base, "derived": derived}) == {}
