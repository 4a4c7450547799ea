"""The tokens by which something outside names a branch."""

import hmac
import re
from typing import NamedTuple

from ..errors import UsageError
from .refs import digest

_TOKEN = re.compile(r"((\d{1,18})-(\d{1,9})-(\d{1,10})-[0-9a-f]{32})([0-9a-f]{6})", re.ASCII)
_NOT_OURS = "This is not the token of a branch. Pass what current().token gave, unchanged."


class Address(NamedTuple):
    """The branch that a token names."""

    run_id: int
    step_number: int
    branch: int

    def token(self, secret: str) -> str:
        """It ends in a checksum, which tells a token whose run has been pruned from a mangled one."""
        place = "-".join(map(str, self))
        signed = f"{place}-{hmac.digest(secret.encode(), place.encode(), 'sha256').hex()[:32]}"
        return signed + digest(signed)[:6]

    @classmethod
    def of(cls, token: object) -> "Address":
        """What it claims, which only `verify` can confirm."""
        match = _TOKEN.fullmatch(token) if isinstance(token, str) else None
        if match is None or digest(match[1])[:6] != match[5]:
            raise UsageError(_NOT_OURS)
        return cls(*map(int, match.group(2, 3, 4)))

    def verify(self, token: str, secret: str) -> None:
        if not hmac.compare_digest(token, self.token(secret)):
            raise UsageError(_NOT_OURS)
