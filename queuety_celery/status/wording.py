"""Parts of the sentences that a status has."""


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
