"""Other packages' private names can change in any release, so each one that we use is listed here with its reason."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGES = ("queuety_celery", "django_queuety")

UNAVOIDABLE = {
    "_should_have_exited": "billiard's record of a SIGTERM has a public name only in its newest versions.",
    "_target": "The only way from a pool process to billiard's loop, which holds the limits for each child.",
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
    "_thread": "a module of the standard library",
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
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()) if is_self(owner):
                names.add(name)
    return names


def foreign_names(node, in_module, in_packages):
    """A name on `self` may come from any base class of ours. On another object it is ours only within its module."""
    match node:
        case ast.Import(names=aliases):
            return [part for alias in aliases for part in alias.name.split(".")]
        case ast.ImportFrom(module=module, names=aliases, level=0) if module.partition(".")[0] not in PACKAGES:
            return [*module.split("."), *(alias.name for alias in aliases)]
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr" | "delattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            )
        ) if name not in (in_packages if is_self(owner) else in_module):
            return [name]
    return []


def private_uses(sources):
    """The places at which each private name of another package is used."""
    trees = {path: ast.parse(source) for path, source in sources.items()}
    defined = {path: defined_in(tree) for path, tree in trees.items()}
    in_packages = set().union(*defined.values())
    uses = defaultdict(list)
    for path, tree in trees.items():
        for node in ast.walk(tree):
            for name in filter(is_private, foreign_names(node, defined[path], in_packages)):
                uses[name].append(f"{path}:{node.lineno}")
    return {name: places for name, places in uses.items() if name not in DOCUMENTED}


def test_the_private_names_in_use_are_those_that_are_listed():
    root = Path(__file__).parents[2]
    paths = [path for package in PACKAGES for path in (root / package).rglob("*.py")]
    uses = private_uses({path.relative_to(root): path.read_text() for path in paths})
    assert {name: places for name, places in uses.items() if name not in UNAVOIDABLE} == {}, "avoid it, or list it"
    assert UNAVOIDABLE.keys() - uses.keys() == set(), "no longer used"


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
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert list(private_uses({"module": source})) == ["_hidden"]


def test_the_scan_passes_over_our_own_names():
    base = "class Base:\n def __init__(self): self._own = 1\n def __eq__(self, other): return other._own"
    derived = "from .base import _helper\nclass Derived(Base):\n def method(self): return self._own, self.__class__"
    assert private_uses({"base": base, "derived": derived}) == {}
