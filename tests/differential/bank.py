"""The project's own code in a random workflow. Workers call it on one database, and the serial loop on another."""

import random
import time
from decimal import Decimal

from django.db.models import F, Sum

from queuety_celery import PermanentError, RetryAfter

from ..keyed.models import Account
from ..support.ledger import Ledger


class ServiceDown(ConnectionError):
    pass


def key_of(item):
    return item.pk if isinstance(item, Account) else int(item["key"])


class Bank:
    """Owns a case's accounts on one database, and flags in files for what no rollback undoes."""

    def __init__(self, case, database):
        self.case, self.database = case, database
        self.accounts = Account.objects.using(database).filter(pk__range=(case.till, case.keys[-1]))

    def open_accounts(self):
        keys = [self.case.till, *self.case.keys]
        self.accounts.bulk_create(Account(pk=key, stage=int(key % 7 == 3)) for key in keys)

    def due(self, step):
        """Names no database, so that the routers choose."""
        return Account.objects.filter(pk__range=(self.case.keys[0], self.case.keys[-1]), stage__lte=step.number)

    def rows(self):
        return list(self.accounts.order_by("pk").values_list())

    def _flag(self, step, name):
        return Ledger().directory / f"{self.database}-{self.case.till}-{step.name}-{name}"

    def has(self, step, flag):
        return self._flag(step, flag).exists()

    def note(self, step, flag):
        """Says whether it is new."""
        is_new = not self.has(step, flag)
        self._flag(step, flag).touch()
        return is_new

    def mend(self, step, key):
        self.note(step, f"mended-{key}")
        self.accounts.filter(pk=key).update(stage=step.number)

    def end_trial(self):
        """Gives the keys that handlers have had. Meanwhile the site closes an account that is yet to come."""
        self.accounts.filter(pk=self.case.keys[-1]).update(stage=9)
        return {key for key in self.case.keys if self.has(self.case.steps[0], f"called-{key}")}

    def pay(self, step, items):
        """One call of a handler. Gives an output or an exception for each item."""
        assert not step.held or self.has(step, "released"), "hold_while said to wait"
        for item in items:
            self.note(step, f"called-{key_of(item)}")
        if not step.atomic:
            self._call_service(step, items)
        faults = {key: fault for key in map(key_of, items) if (fault := self._fault(step, key))}
        good = [item for item in items if step.fails == "late" or key_of(item) not in faults]
        if step.claims:
            claimed = map(key_of, good if step.atomic else items)
            self.accounts.filter(pk__in=list(claimed)).update(stage=step.number + 1)
        outputs = {} if faults and step.fails == "early" else self._write(step, good)
        if step.atomic:
            self._call_service(step, items)
        if faults and step.fails != "returned":
            raise next(iter(faults.values()))
        return [(outputs | faults)[key_of(item)] for item in items]

    def _write(self, step, items):
        if step.is_slow and self.database == "default":
            time.sleep(random.uniform(0, 0.08))
        outputs = {key_of(item): self._visit(step, item) for item in items}
        for key, output in outputs.items():
            paid = self.accounts.filter(pk=key + step.reach if step.reach else self.case.till)
            paid.update(balance=F("balance") + Decimal(output.get("amount", "1.25")))
            if step.removals.get(key) == "close":
                paid.update(stage=step.number + 1)
            elif step.removals.get(key) == "delete":
                paid.delete()
        return outputs

    def _visit(self, step, item):
        if not isinstance(item, Account):
            own = self.accounts.filter(pk=key_of(item))
            own.update(visits=F("visits") + 1)
            return {**item, "balance": own.values_list("balance", flat=True).first() if step.ordered else None}
        item.visits += 1
        if step.claims:
            item.stage = step.number + 1
        # Saving every column is safe only if the row is fresh, and nothing else can change it meanwhile.
        item.save(using=self.database, update_fields=None if step.atomic or step.ordered else ["visits"])
        return {"key": item.pk, "visits": item.visits, "balance": item.balance if step.ordered else None}

    def _fault(self, step, key):
        kind = step.faults.get(key)
        if not kind or self.has(step, f"mended-{key}"):
            return None
        if kind in ("glitch", "deferred") and not self.note(step, f"met-{key}"):
            return None
        if kind == "deferred":
            return RetryAfter(0.05)
        return (PermanentError if kind == "refused" else ValueError)(f"Żółć {kind} {key}")

    def _call_service(self, step, items):
        if step.outage_from and not self.has(step, "recovered"):
            if max(map(key_of, items)) >= step.outage_from:
                self.note(step, "down")
            if self.has(step, "down"):
                raise ServiceDown

    def add_up(self, total, outputs, failed):
        """A reducer's work."""
        total += sum(map(key_of, outputs)) - failed
        self.accounts.filter(pk=self.case.till).update(visits=F("visits") + total)
        return total

    def audit(self):
        return self.accounts.aggregate(sum=Sum("balance"))["sum"]
