"""Parts of the sentences that a status has."""


def counted(count: int, one: str, many: str = "") -> str:
    plural = many or (f"{one}es" if one.endswith(("ch", "ss")) else f"{one}s")
    return f"{count:,} {one if count == 1 else plural}"
