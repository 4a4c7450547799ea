"""The end of every transaction on a run: see to its step's ranges and wake-ups, and set its timer."""

from ...definition.completion import Verdict
from ...definition.steps import Wait
from ...records.ranges import Range, RangeState
from ...records.runs import StepStatus
from ..counting import outages, pace
from ..transaction import RunTransaction
from . import holds, ranges, rate_limits
from .budget import Budget
from .cutting import BatchSizes, Cutter, LeaseRequest, StartChildren, cutter_for
from .held_cutting import held_cutter
from .offers import Offers
from .outbox import Outbox, report_lost_tasks
from .shares import Shares


def supply(
    txn: RunTransaction,
    request: LeaseRequest | None = None,
    batch_sizes: BatchSizes | None = None,
    start_children: StartChildren | None = None,
    *,
    resend: bool = False,
) -> list[Range]:
    """Returns the ranges that `request` has leased. With `resend`, the wake-ups on their way are taken for lost."""
    leased: list[Range] = []
    if not txn.may_start_branches or isinstance(txn.spec.work(0), Wait):
        ranges.stop_supply(txn)
        txn.run.route = txn.run.stale_at = None
        Shares(txn).settle()
    elif not txn.reads_old_snapshot:
        request = request if request and request.only_step in (None, txn.step.number) else None
        outages.review(txn, txn.step)
        cutter = held_cutter(txn)
        outbox = Outbox(txn) if txn.spec.sends_tasks and not cutter else None
        if txn.spec.is_recorded:
            cutter = outbox
        cutter = cutter or cutter_for(txn, request, batch_sizes, start_children)
        leased = _replenish(txn, cutter, outbox, request, resend=resend)
        _update_stats(txn)
    report_lost_tasks(txn)
    _set_timer(txn)
    return leased


def _replenish(
    txn: RunTransaction, cutter: Cutter, outbox: Outbox | None, request: LeaseRequest | None, *, resend: bool
) -> list[Range]:
    step, is_woken, leased = txn.step, bool(request and request.woken), []
    offers, shares = Offers(txn, cutter, request), Shares(txn)
    if resend or offers.are_too_many():
        offers.start_afresh()
    if cutter.must_withdraw():
        offers.withdraw()
    # Not for an answer that is only stale: on a long queue, no task would ever be reached in time.
    if step.hold_message:
        ranges.withdraw_messages(txn)
    if resend and outbox:
        outbox.resend(txn.run.route if txn.enforces_limits else None)

    # May anything start, and how much?
    cap = shares.claim(is_asked=request is not None or outbox is not None)
    # With no range ready, a slot that reports cannot pass on a place that a lowered cap has taken away.
    # What was offered without a share may have lost its wake-up.
    if cap < ranges.places_in_use(txn) or (shares.has_claimed and not (step.is_accepting or is_woken)):
        offers.withdraw()
    budget = _budget(txn, cap, cutter)
    hold = budget.hold(ranges.places_in_use(txn))

    if hold is None:
        # What is next, and who is told?
        if outbox and shares.is_lacking:  # no slot will come with the lock, to get it a share
            txn.look_again_at = txn.now
        elif outbox:
            outbox.cut(budget)
        if cutter is not outbox and not (outbox and outbox.is_backed_up):
            cutter.cut(budget)
        if request and cutter.may_lease():
            leased = offers.lease(request, budget)
            options = txn.spec.call_options(0)
            budget = budget.after_starts(
                sum(options.calls_for(own.size) for own in leased if own.has_branches and not outbox)
            )
        offers.offer_more(budget)
    # The first would leave its offer without a wake-up. With the second, cheap branches would overtake a dear one.
    elif is_woken or txn.spec.call_options(0).cost_limit:
        ranges.withdraw(txn)
    _keep_hold(txn, budget, cutter)
    offers.announce(needs_lock=cutter.needs_lock or shares.is_lacking, resend=resend)
    shares.settle(has_uncut_work=cutter.has_uncut_work())
    return leased


def _budget(txn: RunTransaction, cap: float, cutter: Cutter) -> Budget:
    step, options = txn.step, txn.spec.call_options(0)
    interval = None if txn.spec.has_several_handlers else rate_limits.interval(options, txn.enforces_limits)
    has_work = interval is not None and (cutter.has_uncut_work() or txn.free_ranges())
    next_start = rate_limits.next_start(txn.db, step, options, interval) if has_work else 0
    return Budget(now=txn.now, cap=cap, placed_hold=holds.standing(txn), interval=interval, next_start=next_start)


def _keep_hold(txn: RunTransaction, budget: Budget, cutter: Cutter) -> None:
    """Store what holds the step now that its slots have their work, unless an offer will bring a slot to look."""
    hold = budget.hold(ranges.places_in_use(txn))
    if hold is None or hold != txn.step.hold:
        holds.lift(txn.step)
        has_work = cutter.has_uncut_work() or txn.free_ranges()
        if hold and has_work and not txn.ranges_in(RangeState.OFFERED):
            holds.place(txn, hold)


def _update_stats(txn: RunTransaction) -> None:
    """Keep up what the status and the stats read from the step's row."""
    step, options = txn.step, txn.spec.call_options(0)
    step.route, step.in_chunks = options.route, bool(options.chunk_size)
    is_held = step.hold or step.hold_message or outages.current(step)
    step.is_limited = bool(options.max_concurrency or options.start_interval or options.cost_limit or is_held)
    starts = [lease.leased_at or txn.now for lease in txn.ranges_in(RangeState.LEASED)]
    pace.begin(step, min(starts, default=txn.now if step.in_flight else None))
    pace.move_along(step, pace.LeaseStats(len(starts), sum(starts) / (len(starts) or 1)), txn.now)
    if not (txn.ranges_in(RangeState.OFFERED, RangeState.SENT) or (txn.free_ranges() and not step.is_limited)):
        step.due_since = None
    elif step.due_since is None or (step.is_limited and txn.report_times):
        step.due_since = txn.now


def _set_timer(txn: RunTransaction) -> None:
    """When the run must next be looked at, if no slot does so sooner."""
    run, step, now = txn.run, txn.step, txn.now
    timers = [txn.look_again_at, *(waiting.wake_at for waiting in txn.steps_with_timeouts())]
    has_left_work = txn.reads_old_snapshot or txn.look_again_at == now or (run.has_shares and not txn.may_lock_keys)
    if has_left_work or run.problem:  # in the second case, sweepers look at nothing but its timer
        timers.append(now)
        txn.effects.recipients.append(run.id)
    if not run.status.finished:
        timers.append(None if run.flow.ending else run.deadline)
        timers.append(None if run.is_late else run.late_at)
        if step.status is StepStatus.OPEN:
            timers += [step.wake_at, now if step.reviving else None]
    if txn.may_start_branches:
        timers += holds.ends(step, now)
        if txn.spec.verdict(step) is not Verdict.UNDECIDED:  # by children that had already completed
            timers.append(now)
    run.due_at = min((timer for timer in timers if timer is not None), default=None)
    if run.due_at is not None:
        txn.effects.timers[run.id] = run.due_at - now
