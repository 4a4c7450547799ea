"""What the manual says that a random workflow does, as a plain loop over a copy of its rows."""

from django.db import transaction

from .bank import Bank, PermanentError, RetryAfter, key_of

COPY = "second"
SKIPPED = object()


def run_serially(case):
    return SerialLoop(case).run()


class SerialLoop:
    """Owns the copy, and the record of what a person had to do."""

    def __init__(self, case):
        self.case, self.bank = case, Bank(case, COPY)
        self.stopped_by, self.trial = set(), None
        self.failed = None  # the latest step with failures, the total before it, and its failed items
        self.raised = {}  # by index, the last error of a call in the current step or in the one that it retries

    def run(self):
        self.bank.open_accounts()
        for step in self.case.steps:
            self.bank.note(step, "released")
            self.bank.note(step, "recovered")
        runs = [self.steps(self.case.steps, total=0, pause_after=self.case.pause_after)]
        if self.failed and self.case.retries_failed:
            step, total, items, self.raised = self.failed
            for item in items.values():
                self.bank.mend(step, key_of(item))
            runs.append(self.steps(self.case.steps[step.number :], total, items))
        return {"runs": runs, "rows": self.bank.rows(), "stopped_by": self.stopped_by, "trial": self.trial}

    def steps(self, steps, total, items=None, pause_after=None):
        state = {}
        for step in steps:
            items = items or dict(enumerate(self.read(step)))
            ends = self.for_each(step, items, pause_after)
            failures = {index: end for index, end in ends.items() if isinstance(end, Exception)}
            outputs = {index: end for index, end in ends.items() if isinstance(end, dict)}
            state[step.name] = {
                "outputs": outputs if step.keeps_results else {},
                "failures": {index: _wording(error) for index, error in failures.items()},
                "counts": (len(ends), len(outputs), len(failures), len(ends) - len(outputs) - len(failures)),
            }
            if failures:
                self.failed = step, total, {index: items[index] for index in sorted(failures)}, self.raised
            if step.reduces:
                kept = state[step.name]["outputs"].values()
                total = self.in_transaction(self.bank.add_up, total, kept, len(failures))
            items, pause_after, self.raised = None, None, {}
        return {**state, "total": total, "audit": self.bank.audit()}

    def read(self, step):
        if step.source != "rows":
            return self.case.payments(step)
        return [{"key": row.pk} for row in self.bank.due(step).using(COPY).order_by("pk")]

    def for_each(self, step, items, pause_after):
        pairs = list(items.items())
        ends = self.in_chunks(step, pairs[: pause_after or 0])
        if pause_after:
            self.trial = self.bank.end_trial()
        return ends | self.in_chunks(step, pairs[pause_after or 0 :])

    def in_chunks(self, step, pairs):
        ends, size = {}, step.chunk_size or 1
        for start in range(0, len(pairs), size):
            ends |= self.call(step, dict(pairs[start : start + size]))
        for index, item in pairs:
            if isinstance(ends[index], Exception) and step.on_failure != "tolerate":
                self.stopped_by.add((step.name, index))
                if step.on_failure == "skip":
                    ends[index] = SKIPPED
                else:
                    self.bank.mend(step, key_of(item))
                    ends |= self.call(step, {index: item})
        return ends

    def call(self, step, items, attempt=1):
        """Calls the handler until each item has ended, and gives its output, its exception or SKIPPED."""
        loaded = self.load(step, items)
        ends = {index: self.end_of_missing(step, index, items[index]) for index in items.keys() - loaded.keys()}
        if not loaded:
            return ends
        items = {index: items[index] for index in loaded}
        try:
            results = self.in_transaction(self.bank.pay, step, list(loaded.values()), atomic=step.atomic)
            is_split = False
        except RetryAfter as error:
            self.raised |= dict.fromkeys(items, error)
            return ends | self.call(step, items, attempt)
        except (PermanentError, ValueError) as error:
            results, is_split = [error] * len(items), len(items) > 1 and step.attempts > 1
        for (index, item), result in zip(items.items(), results, strict=True):
            if isinstance(result, Exception):
                self.raised[index] = result
            if is_split or isinstance(result, RetryAfter):
                ends |= self.call(step, {index: item}, attempt)
            elif isinstance(result, ValueError) and attempt < step.attempts:
                ends |= self.call(step, {index: item}, attempt + 1)
            else:
                ends[index] = result
        return ends

    def end_of_missing(self, step, index, item):
        """A row that no longer matches is skipped, unless a call that raised may have left it half done."""
        may_be_half_done = not step.atomic and self.bank.accounts.filter(pk=key_of(item)).exists()
        return self.raised.get(index, SKIPPED) if may_be_half_done else SKIPPED

    def load(self, step, items):
        if step.source != "rows" or step.handler == "child":
            return items
        rows = self.bank.due(step).using(COPY).in_bulk(map(key_of, items.values()))
        return {index: rows[key_of(item)] for index, item in items.items() if key_of(item) in rows}

    def in_transaction(self, work, *arguments, atomic=True):
        if not atomic:
            return work(*arguments)
        with transaction.atomic(using=COPY):
            result = work(*arguments)
            transaction.set_rollback(self.case.dry_run, using=COPY)
        return result


def _wording(error):
    return "deferred" if isinstance(error, RetryAfter) else str(error)
