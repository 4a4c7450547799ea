"""Child runs: starting them, and reading the letters that parents and children send each other."""

from collections.abc import Sequence
from uuid import uuid4

from ..definition.steps import Child
from ..records import BranchRow, BranchStatus, Failure, Held, Notice, Refs, Run, RunStatus, Succeeded
from ..values import codec
from ..values.loading import Values
from ..values.packing import Packer
from ..values.refs import writes_to_output
from . import control, stopping, transitions
from .advance import advance
from .count import Tally
from .turn import Turn

CHILDREN_PER_TURN = 100
_LETTERS_PER_TURN = 200
# An item has already passed the limits, as part of its list.
_ITEM_PACKER = Packer(2**62, 2**62, "")


def start_children(turn: Turn, work: Child, branches: Sequence[Held]) -> None:
    run, visit, tx = turn.run, turn.visit, turn.tx
    had_child = [held.branch for held in branches if held.has_row]
    earlier = {row.index: tx.run(row.child_id) for row in tx.branches_at(visit, had_child) if row.child_id}
    item_text = Values(lambda query: query(tx), run.family, frozen=False).item_texts(visit.items)
    rows = []
    for held in branches:
        child, attempts = earlier.get(held.branch), 1
        if child and _can_resume(turn, child):
            # One that is on its way out only finishes that. The branch's attempt will be the child after it.
            attempts = int(_may_succeed(child))
            turn.tell_child(child, Notice.RETRY)
        else:
            state = visit.state
            if visit.items is not None:
                item, pages = _ITEM_PACKER.value(codec.decode(item_text(held.branch)), "item")
                tx.add_pages(run.family, pages)
                state = state | {"item": item, "index": str(held.branch)}
            child = _start_child(turn, work, held.branch, state, _key_for(turn, held.branch, child))
        rows.append(BranchRow(index=held.branch, status=BranchStatus.RUNNING, attempts=attempts, child_id=child.id))
    tx.put_branches(visit, rows)
    visit.places += len(rows)


def _can_resume(turn: Turn, child: Run) -> bool:
    """If it cannot, a retry starts another child in its place."""
    is_called_off = child.status.finished and not (_may_succeed(child) or transitions.cleanup_failed(child))
    return child.parent_id == turn.run.id and not is_called_off


def _may_succeed(child: Run) -> bool:
    return child.status is RunStatus.COMPLETED or (
        transitions.may_go_on(child) and not transitions.cleanup_failed(child)
    )


def _was_undone(child: Run) -> bool:
    return child.journey.undone or child.journey.undone_below


def _key_for(turn: Turn, index: int, earlier: Run | None) -> str:
    if earlier is None:
        return turn.visit.branch_key(index)
    # With the old keys, a provider would take work that has been undone for work that is already done.
    return uuid4().hex if _was_undone(earlier) else earlier.key


def _start_child(turn: Turn, work: Child, index: int, state: Refs, key: str) -> Run:
    parent = turn.run
    definition = turn.definition.children[work.number]
    child = Run(
        name=definition.name,
        task_id=str(uuid4()),
        key=key,
        definition=parent.definition,
        path=f"{parent.path}/{work.number}",
        state=state,
        context=parent.context,
        root_id=parent.family,
        parent_id=parent.id,
        parent_visit=turn.visit.number,
        parent_index=index,
        created_at=turn.now,
    )
    control.begin(turn.on_new_run(child, definition))
    return child


def read_letters(turn: Turn) -> None:
    if not (turn.run.parent_id or turn.definition.children):
        return
    letters = turn.tx.letters(turn.run.id, _LETTERS_PER_TURN)
    if senders := {letter.sender_id for letter in letters if letter.notice is Notice.FINISHED}:
        _count_children(turn, turn.tx.settled_children(senders))
    for letter in letters:
        if letter.notice is not Notice.FINISHED:
            _obey(turn, letter.notice)


def _obey(turn: Turn, notice: Notice) -> None:
    if notice is Notice.RETRY:
        if not control.retry_obstacle(turn.run, turn.visit):
            control.retry(turn)
    else:
        {Notice.CANCEL: _give_up, Notice.PAUSE: control.pause, Notice.RESUME: control.resume}[notice](turn)
    # The parent ignores a child that has unread letters, so it must hear the outcome again.
    if turn.run.status.finished:
        turn.tell_parent()
    advance(turn)


def _give_up(turn: Turn) -> None:
    run = turn.run
    if run.status is RunStatus.COMPLETED:
        # It will be in no aggregate, so nothing else could undo it.
        if run.journey.undo and not _is_awaited(turn):
            stopping.stop(turn, RunStatus.CANCELLED, stopping.CANCELLED_CAUSE)
    elif not control.cancel(turn):
        # It is already on its way out, and the parent may be waiting for it to get there.
        control.resume(turn)


def _is_awaited(turn: Turn) -> bool:
    """Whether the parent has yet to count this run. It counts none that has unread letters, so this needs no lock."""
    run = turn.run
    visit = turn.tx.visit(run.parent_id or 0, run.parent_visit or 0)
    rows = turn.tx.branches(visit, None, run.parent_index or 0, 1) if visit else []
    return any(row.child_id == run.id and row.status is BranchStatus.RUNNING for row in rows)


def _count_children(turn: Turn, children: Sequence[Run]) -> None:
    if any(map(_was_undone, children)):
        turn.remember(undone_below=True)
    for number in {child.parent_visit for child in children if child.parent_visit}:
        visit = turn.visit_number(number)
        own = [child for child in children if child.parent_visit == number]
        rows = turn.tx.branches_at(visit, [child.parent_index or 0 for child in own])
        awaited = {row.child_id: row for row in rows if row.status is BranchStatus.RUNNING}
        tally = Tally(turn, visit)
        for child in own:
            if row := awaited.get(child.id):
                visit.places -= 1
                unfinished = visit.unfinished
                _count_child(tally, row, child)
                is_left_out = visit.unfinished == unfinished
                can_undo = child.status is RunStatus.COMPLETED and child.journey.undo
                if is_left_out and (can_undo or transitions.may_go_on(child)):
                    turn.tell_child(child, Notice.CANCEL)
        tally.save()


def _count_child(tally: Tally, row: BranchRow, child: Run) -> None:
    held = Held(row.index, has_row=True)
    if child.status is RunStatus.COMPLETED:
        writes = {key: child.state[key] for key in child.journey.written}
        tally.succeed(held, Succeeded(held.branch, writes_to_output(writes)))
    elif not row.attempts and not transitions.cleanup_failed(child):
        tally.hand_back(held)
    elif child.status is RunStatus.FAILED:
        tally.fail(held, Failure("WorkflowFailed", f"Run {child.id} failed. {child.error}"))
    else:
        tally.fail(held, Failure("WorkflowCancelled", f"Run {child.id} was cancelled."))
