"""Child runs: starting them, and reading the letters that parents and children send each other."""

from collections.abc import Sequence
from uuid import uuid4

from .. import codec
from ..records import BranchRow, BranchStatus, Failure, Held, Notice, Refs, Run, RunStatus, Succeeded
from ..refs import Packer, writes_to_output
from ..steps import Child
from ..values import Values
from . import control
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
        child = earlier.get(held.branch)
        if child and _can_resume(turn, child):
            tx.send(Notice.RETRY, run.id, child.id)
            turn.effects.addressees.append(child.id)
        else:
            state = visit.state
            if visit.items is not None:
                item, pages = _ITEM_PACKER.value(codec.decode(item_text(held.branch)), "item")
                tx.add_pages(run.family, pages)
                state = state | {"item": item, "index": str(held.branch)}
            child = _start_child(turn, work, held.branch, state, _key_for(turn, held.branch, child))
        rows.append(BranchRow(index=held.branch, status=BranchStatus.RUNNING, attempts=1, child_id=child.id))
    tx.put_branches(visit, rows)
    visit.places += len(rows)


def _can_resume(turn: Turn, child: Run) -> bool:
    fully_undone = child.journey.undone and child.visit == child.journey.stopped_at
    return child.parent_id == turn.run.id and child.status is not RunStatus.CANCELLED and not fully_undone


def _key_for(turn: Turn, index: int, earlier: Run | None) -> str:
    if earlier is None:
        return turn.visit.branch_key(index)
    # With the old keys, a provider would take work that has been undone for work that is already done.
    return uuid4().hex if earlier.journey.undone else earlier.key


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
        {Notice.CANCEL: control.cancel, Notice.PAUSE: control.pause, Notice.RESUME: control.resume}[notice](turn)
    # The parent ignores a child that has unread letters, so it must hear the outcome again.
    if turn.run.status.finished:
        turn.tell_parent()
    advance(turn)


def _count_children(turn: Turn, children: Sequence[Run]) -> None:
    for number in {child.parent_visit for child in children if child.parent_visit}:
        visit = turn.visit_number(number)
        own = [child for child in children if child.parent_visit == number]
        rows = turn.tx.branches_at(visit, [child.parent_index or 0 for child in own])
        awaited = {row.child_id for row in rows if row.status is BranchStatus.RUNNING}
        tally = Tally(turn, visit)
        for child in own:
            if child.id in awaited:
                visit.places -= 1
                _count_child(tally, Held(child.parent_index or 0, has_row=True), child)
        tally.save()


def _count_child(tally: Tally, held: Held, child: Run) -> None:
    if child.status is RunStatus.COMPLETED:
        writes = {key: child.state[key] for key in child.journey.written}
        tally.succeed(held, Succeeded(held.branch, writes_to_output(writes)))
    elif child.status is RunStatus.FAILED:
        tally.fail(held, Failure("WorkflowFailed", f"Run {child.id} failed. {child.error}"))
    else:
        tally.fail(held, Failure("WorkflowCancelled", f"Run {child.id} was cancelled."))
