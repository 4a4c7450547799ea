"""What `manage.py queuety` accepts. Ids and JSON are checked later, so that their errors come without a usage text."""

import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from queuety_celery import RunStatus, UsageError
from queuety_celery.definition.overrides import CHANGEABLE

from ..typed import option_value, strict_json


def add_actions(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    common, waiting = ArgumentParser(add_help=False), ArgumentParser(add_help=False)
    common.add_argument("-h", "--help", action="help", help="show this help message and exit")
    common.add_argument("--json", action="store_true", help="print JSON")
    # Django's own options, which people put last.
    for option in ("--settings", "--pythonpath"):
        common.add_argument(option, default=SUPPRESS, help=SUPPRESS)
    for option in ("--traceback", "--no-color"):
        common.add_argument(option, action="store_true", default=SUPPRESS, help=SUPPRESS)
    waiting.add_argument("--wait", action="store_true", help="show progress until the end; fail if the run does")
    waiting.add_argument("--timeout", type=float, metavar="SECONDS", help="stop waiting after this long")

    def action(name: str, summary: str, *, waits: bool = False) -> ArgumentParser:
        parents = [common, waiting] if waits else [common]
        return actions.add_parser(
            name, help=summary, description=summary, parents=parents, add_help=False, allow_abbrev=False
        )

    start = action("start", "Start a registered workflow.", waits=True)
    start.add_argument("name", metavar="NAME")
    _add_json(start, "state", "the start state, a JSON object")
    start.add_argument("--param", action="append", metavar="NAME=VALUE", help="a field of its form; repeatable")
    _add_json(start, "context", "the run's context, a JSON object")
    start.add_argument("--tag", action="append", metavar="NAME=VALUE", help="a tag to find the run by; repeatable")
    start.add_argument("--idempotency-key", metavar="KEY", help="the same key gives the same run")
    start.add_argument("--pause-after", type=int, metavar="N", help="run only the first N items, and then pause")
    start.add_argument("--dry-run", action="store_true", help="roll back whatever the handlers write")
    start.add_argument("--overlap", choices=["allow", "skip"], default="allow", help="while a twin is unfinished")

    status = action("status", "Show a run.", waits=True)
    status.add_argument("id", metavar="ID")
    status.add_argument("--show-state", action="store_true", help="print its whole state and its context too")
    status.add_argument("--failures", action="store_true", help="list every failed branch, with its item")

    listing = action("list", "List runs, newest first.")
    listing.add_argument("--status", action="append", choices=[status.value for status in RunStatus])
    listing.add_argument("--name", help="only runs of this workflow")
    listing.add_argument("--tag", action="append", metavar="NAME=VALUE", help="only runs with this tag; repeatable")
    listing.add_argument("--children", action="store_true", help="include child runs")
    listing.add_argument("--limit", type=int, default=20, metavar="N", help="default: %(default)s")

    for steering in (
        action("retry", "Resume failed runs at their failed step.", waits=True),
        action("cancel", "Cancel runs."),
        action("pause", "Pause runs."),
        action("resume", "Resume paused runs.", waits=True),
    ):
        steering.add_argument("ids", nargs="+", metavar="ID")

    rerun = action("retry-failed", "Start a linked run over the items that failed in a completed run.", waits=True)
    rerun.add_argument("id", metavar="ID")
    rerun.add_argument("--step", metavar="NAME", help="default: the latest for_each that had failures")

    update = action("update", 'Change a step\'s options on a run in flight. The value "none" lifts a limit.')
    update.add_argument("id", metavar="ID")
    update.add_argument("--step", metavar="NAME", help="default: the current one; CHILD.NAME for a child workflow's")
    for option in CHANGEABLE:
        update.add_argument(f"--{option.replace('_', '-')}", dest=f"new_{option}", metavar="VALUE")

    skip = action("skip", "Give up on failed or waiting branches.", waits=True)
    for choosing in (skip, action("retry-branches", "Run failed or waiting branches again now.", waits=True)):
        choosing.add_argument("id", metavar="ID")
        choosing.add_argument("indexes", nargs="*", metavar="INDEX", help="default: all that have failed or wait")
        choosing.add_argument("--error-type", metavar="NAME", help="only those whose last error has this type")
    skip.add_argument("--reason", default="", metavar="TEXT", help="for the run's history")

    action("stats", "Count the branches on each queue, and the runs of each workflow.")

    signal = action("signal", "Send a run a signal.", waits=True)
    signal.add_argument("id", metavar="ID")
    signal.add_argument("signal", metavar="SIGNAL")
    _add_json(signal, "payload", "any JSON value")
    signal.add_argument("--token", help="the wait's token, from status: fail if that wait is over")

    action("sweep", "Look once for due, lost and unannounced work, as workers do.")

    prune = action("prune", "Delete old finished runs.")
    prune.add_argument("--older-than", type=float, required=True, metavar="DAYS")
    prune.add_argument("--include-failed", action="store_true", help="delete failed runs too")
    prune.add_argument("--dry-run", action="store_true", help="only count")


def _add_json(parser: ArgumentParser, name: str, summary: str) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument(f"--{name}", metavar="JSON", help=summary)
    either.add_argument(f"--{name}-file", metavar="FILE", help="the same from a file, or - for standard input")


def json_value(options: Mapping[str, Any], name: str, *, object_only: bool = False) -> Any:
    """The value of `--name` or `--name-file`; None without either."""
    text, path = options[name], options[f"{name}_file"]
    if text is None and path is None:
        return None
    source = f"--{name}" if path is None else f"--{name}-file {path}"
    try:
        if path is not None:
            text = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        value = strict_json(text)
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source} is not valid {error.encoding.upper()} at line {line}. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}.") from error
    if object_only and not isinstance(value, dict):
        raise UsageError(f'{source} must be a JSON object, such as {{"site_id": 42}}.')
    return value


def tags_in(texts: Iterable[str] | None) -> dict[str, str]:
    tags: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or tags.setdefault(name, value) != value:
            raise UsageError(f"--tag takes NAME=VALUE, such as order=1234, once for each name; not {text!r:.80}.")
    return tags


def changed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: text for name in CHANGEABLE if (text := options[f"new_{name}"]) is not None}
    if not given:
        raise UsageError("Name an option to change, such as --max-concurrency 5 or --rate-limit none.")
    return {name: option_value(name, text) for name, text in given.items()}
