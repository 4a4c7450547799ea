"""Reading an exception without trusting it.

Its class is the user's: any attribute, `str()`, `bool()`, `==` and `isinstance()` may raise, and it may be frozen.
Outside this module, only pass such an exception on, compare it with `is`, and ask `is_a` about its class.
"""

import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import TracebackType, UnionType
from typing import Any, TypeAlias

from ...records import tracebacks

ExcInfo: TypeAlias = tuple[type[BaseException], BaseException, TracebackType | None]

MAX_MESSAGE = 4_000
_MAX_TRACEBACK = 40_000
_MAX_EXCEPTIONS = 60
_MAX_MEMBERS = 15  # as many of a group as Python prints
_MAX_NOTES = 100
_MAX_TEMPLATES = 256
_SET_IN_PASSING = ("__traceback__", "__context__", "__cause__")

_templates: dict[Hashable, str] = {}


def is_a(error: BaseException, kind: type | UnionType) -> bool:
    return issubclass(type(error), kind)


def _builtin(error: BaseException, name: str, owner: type = BaseException) -> Any:
    """The interpreter's own field, whatever the class has put in its way."""
    return vars(owner)[name].__get__(error)


def traceback_of(error: BaseException) -> TracebackType | None:
    found: TracebackType | None = _builtin(error, "__traceback__")
    return found


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return _builtin(error, "exceptions", BaseExceptionGroup) if is_a(error, BaseExceptionGroup) else ()


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, at any depth, or else the exception itself."""
    found, waiting = [], [error]
    while waiting:
        if members := _members(member := waiting.pop()):
            waiting += reversed(members)
        else:
            found.append(member)
    return found


def original(error: BaseException) -> BaseException:
    """The frozen exception that `error` displaced, or else `error`.

    `@contextmanager` and `ExitStack` assign to an exception that passes through them, and a frozen one refuses.
    """
    entries = list(_entries(traceback_of(error)))
    for position, entry in enumerate(entries):
        code = entry.tb_frame.f_code
        if code.co_name == "__setattr__" and code.co_argcount >= 2:
            target, name = map(entry.tb_frame.f_locals.get, code.co_varnames[:2])
            if target is not None and is_a(target, BaseException) and type(name) is str and name in _SET_IN_PASSING:
                return _with_callers(target, entries[: max(position - 1, 0)])
    return error


def _with_callers(error: BaseException, callers: list[TracebackType]) -> BaseException:
    """Gives `error` the traceback that it would have had, from the frames that its replacement went through."""
    joined = traceback_of(error)
    for entry in _entries(joined):
        if callers and entry.tb_frame is callers[-1].tb_frame:  # the one with the `with` statement
            joined, callers = entry, callers[:-1]
            break
    for entry in reversed(callers):
        joined = TracebackType(joined, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return BaseException.with_traceback(error, joined)


def restorer(error: BaseException) -> Callable[[], None]:
    """A function that undoes what raising `error` again does to its traceback and context."""
    saved = {name: _builtin(error, name) for name in ("__traceback__", "__context__")}

    def restore() -> None:
        for name, value in saved.items():
            vars(BaseException)[name].__set__(error, value)

    return restore


def storable(text: str, limit: int) -> str:
    """`text` without what a text column refuses, and cut in the middle if it is long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def message_of(error: object) -> str:
    try:
        return storable(str.__str__(str(error)), MAX_MESSAGE)
    except BaseException:
        return "<exception str() failed>"


def _notes_of(error: BaseException) -> list[str]:
    with suppress(BaseException):
        notes = object.__getattribute__(error, "__notes__")
        if isinstance(notes, list | tuple):
            return [message_of(note) for note in islice(notes, _MAX_NOTES)]
        if notes is not None:
            return [message_of(notes)]
    return []


@dataclass(slots=True, eq=False, repr=False)
class _Link:
    """One exception of a chain or a group, with all that a traceback shows of it."""

    error: BaseException
    number: int
    message: str
    notes: list[str]
    earlier: "_Link | None" = None
    is_caused: bool = False  # by `earlier`, and not only raised while that was being handled
    members: "tuple[_Link, ...]" = ()

    def lines(self) -> str:
        kind = type(self.error)
        if issubclass(kind, SyntaxError):  # it also shows the source text
            with suppress(BaseException):
                return "".join(traceback.format_exception_only(self.error)).removesuffix("\n")
        name = kind.__qualname__
        if kind.__module__ not in ("builtins", "__main__"):
            name = f"{kind.__module__}.{name}"
        return "\n".join([f"{name}: {self.message}" if self.message else name, *self.notes])

    def shape(self) -> Hashable:
        """Equal for links whose templates are equal."""
        places = [
            (entry.tb_frame.f_code.co_filename, entry.tb_frame.f_code.co_name, entry.tb_lineno, entry.tb_lasti)
            for entry in _entries(traceback_of(self.error))
        ]
        return (*places, self.is_caused, self.earlier and self.earlier.shape(), *map(_Link.shape, self.members))

    def rebuilt(self, make: "Callable[[_Link, list[Exception]], Exception]") -> Exception:
        """The same chain with the same frames, out of the exceptions that `make` gives."""
        made = make(self, [member.rebuilt(make) for member in self.members])
        if self.earlier:
            setattr(made, "__cause__" if self.is_caused else "__context__", self.earlier.rebuilt(make))
        return made.with_traceback(traceback_of(self.error))


def _imitation(module: str, name: str, message: str, members: list[Exception]) -> Exception:
    namespace = {"__module__": module, "__qualname__": name, "__str__": lambda _: message}
    kind = type(name.rpartition(".")[2], (ExceptionGroup if members else Exception,), namespace)
    made: Exception = kind(message, members) if members else kind(message)
    return made


def _placeholder(link: _Link, members: list[Exception]) -> Exception:
    return _imitation("builtins", tracebacks.PLACEHOLDER, str(link.number), members)


def _copy(link: _Link, members: list[Exception]) -> Exception:
    kind = type(link.error)
    made = _imitation(str(kind.__module__), kind.__qualname__, link.message, members)
    for note in link.notes:
        made.add_note(note)
    return made


def _behaves(error: BaseException) -> bool:
    """Whether it gives the usual answers to what loggers and error trackers ask."""
    str(error), repr(error), hash(error)
    for name in ("errno", "message", "detail"):
        bool(getattr(error, name, None))
    is_group = is_a(error, BaseExceptionGroup)
    return bool(error) and not hasattr(error, "no_such_attribute") and hasattr(error, "exceptions") == is_group


class Description:
    """What an exception, its causes and its members say, read once and within bounds."""

    def __init__(self, error: BaseException) -> None:
        self._links: list[_Link] = []
        self._root = self._read(error)
        self.type_name = storable(type(error).__name__, 150)
        self.message = self._root.message

    def _is_wanted(self, error: BaseException | None) -> bool:
        has_room = len(self._links) < _MAX_EXCEPTIONS
        return error is not None and has_room and all(link.error is not error for link in self._links)

    def _read(self, error: BaseException) -> _Link:
        link = _Link(error, len(self._links), message_of(error), _notes_of(error))
        self._links.append(link)
        link.members = tuple(map(self._read, filter(self._is_wanted, _members(error)[:_MAX_MEMBERS])))
        earlier = _builtin(error, "__cause__")
        link.is_caused = earlier is not None
        if earlier is None and not _builtin(error, "__suppress_context__"):
            earlier = _builtin(error, "__context__")
        if self._is_wanted(earlier):
            link.earlier = self._read(earlier)
        return link

    def template(self) -> str:
        """The traceback with a placeholder for each of `messages()`. Formatting is slow, so it is done once."""
        shape = self._root.shape()
        if (template := _templates.get(shape)) is None:
            text = "".join(traceback.format_exception(self._root.rebuilt(_placeholder)))
            template = storable(text.replace(tracebacks.SHARED, " "), _MAX_TRACEBACK)
            if len(_templates) >= _MAX_TEMPLATES:
                _templates.clear()
            _templates[shape] = template
        return template

    def errors(self) -> list[BaseException]:
        return [link.error for link in self._links]

    def messages(self) -> tuple[str, ...]:
        limit = min(2 * MAX_MESSAGE, _MAX_TRACEBACK // len(self._links))
        return tuple(storable(link.lines(), limit) for link in self._links)

    def exc_info(self, *, copy: bool = False) -> ExcInfo:
        """For a logger or an error tracker: the exception, or a look-alike if it would trip them up."""
        error = self._root.error
        with suppress(BaseException):
            if not copy and all(_behaves(link.error) for link in self._links) and traceback.format_exception(error):
                return type(error), error, traceback_of(error)
        return type(error), self._root.rebuilt(_copy), traceback_of(error)
