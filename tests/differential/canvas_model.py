"""What a canvas should do, worked out with no broker. It reads the signature as Celery's constructors have left it."""

from celery.canvas import maybe_signature
from celery.utils.functional import maybe_list

from .canvas_shapes import CELERY, build

FAILED = "failed"


class _Failed(Exception):
    pass


def _members(header):
    """Those of a nested group take its place."""
    for member in getattr(header, "tasks", header):
        yield from _members(member) if member.subtask_type == "group" else [member]


def _steps(chain):
    """In a chain, Celery leaves out an empty group, and puts a group's only member in its place."""
    for step in chain.tasks:
        if step.subtask_type == "chain" or (step.subtask_type == "group" and len(list(step.tasks)) < 2):
            yield from _steps(step)
        else:
            yield step


def _ends_in_group(signature):
    if signature.subtask_type == "chain":
        return any(map(_ends_in_group, list(_steps(signature))[-1:]))
    return _ends_in_group(signature.body) if signature.subtask_type == "chord" else signature.subtask_type == "group"


def _errbacks(signature):
    return {errback["kwargs"]["label"] for errback in signature.options.get("link_error", ())}


def _all_errbacks(signature):
    parts = list(_members(signature.tasks)) if signature.subtask_type else []
    parts += [signature.body] if signature.subtask_type == "chord" else []
    return _errbacks(signature).union(*map(_all_errbacks, parts))


class Model:
    """Owns what one call of a canvas comes to."""

    def __init__(self, call, *, is_mended=False):
        self.calls = []  # of (label, retries, arguments)
        self.needed_errbacks = set()  # of the tasks that raise
        self.possible_errbacks = set()  # of all that fails, or is never reached
        self.fails_simply = True  # any chord that fails is in no other, and has a single task as its body
        self.has_nested_group = self.has_replacement = False
        self.leaves_group_pending = False  # Celery does not tell a group that its chain has failed before it
        self.abstains = False  # after a body that is a group, Celery may go on with the chain once for each member
        self.failed_tasks = set()
        self._is_mended = is_mended
        self._depth = 0
        signature = build(call["shape"], CELERY, None)
        self.result = self._settled(signature, call["options"].get("args", []))
        members = list(_members(signature.tasks)) if signature.subtask_type == "group" else []
        if self.result != FAILED and len(members) == 1 and _ends_in_group(members[0]):
            (self.result,) = self.result  # Celery unwraps it
        self.calls.sort(key=repr)

    def _run(self, signature, args):
        try:
            return self._result(signature, args)
        except _Failed:
            self.possible_errbacks |= _errbacks(signature)
            raise

    def _run_in_turn(self, steps, args):
        result = []
        self.abstains |= any(step.subtask_type == "chord" and _ends_in_group(step) for step in steps[:-1])
        for position, step in enumerate(steps):
            try:
                args = [result := self._run(step, args)]
            except _Failed:
                self.possible_errbacks.update(*map(_all_errbacks, steps[position + 1 :]))
                self.leaves_group_pending |= any(map(_ends_in_group, steps[position + 1 :]))
                self.fails_simply &= step.subtask_type != "group" or step is steps[-1]
                raise
        return result

    def _run_chord(self, chord, args):
        try:
            results = self._run_all(chord.tasks, args)
        except _Failed:
            self.possible_errbacks |= _all_errbacks(chord.body)
            self.leaves_group_pending |= chord.body.subtask_type == "chain" and _ends_in_group(chord.body)
            self.fails_simply &= not (self._depth or chord.body.subtask_type)
            raise
        result = self._settled(chord.body, [results])
        if result == FAILED:
            self.fails_simply &= not self._depth
            raise _Failed
        return result

    def _result(self, signature, args):
        if signature.subtask_type == "chain":
            steps = list(_steps(signature))
            # Celery does not pass a chain's arguments on to a group with which it begins.
            return self._run_in_turn(steps, [] if steps and steps[0].subtask_type == "group" else args)
        if signature.subtask_type == "group":
            return self._run_all(signature, args)
        if signature.subtask_type == "chord":
            return self._run_chord(signature, args)
        if signature.task == "celery.starmap":
            labels = [label for _, label in signature.kwargs["it"]]
            self.calls += [(label, 0, []) for label in labels]
            return labels
        return self._run_task(signature, [] if signature.immutable else args)

    def _run_all(self, header, args):
        self.has_nested_group |= any(member.subtask_type == "group" for member in getattr(header, "tasks", header))
        self._depth += 1
        results = [self._settled(member, args) for member in _members(header)]
        self._depth -= 1
        if FAILED in results:
            raise _Failed
        return results

    def _settled(self, signature, args):
        try:
            return self._run(signature, args)
        except _Failed:
            return FAILED

    def _run_task(self, signature, args):
        label, script = signature.kwargs["label"], signature.kwargs["script"]
        self.calls += [(label, retries, args) for retries in range(script.get("retries", 0) + 1)]
        if "fails" in script and not self._is_mended:
            self.failed_tasks.add(label)
            self.needed_errbacks |= _errbacks(signature)
            raise _Failed
        if "replacement" in script:
            self.has_replacement, replacement = True, build(script["replacement"], CELERY, None)
            result = self._settled(replacement, [])
            if result == FAILED:
                self.fails_simply &= not replacement.subtask_type
                raise _Failed
        else:
            result = [label, *args]
        for link in maybe_list(signature.options.get("link")) or ():
            self._run(maybe_signature(link), [result])
        return result
