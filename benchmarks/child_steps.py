"""The handlers of the composition benchmark. Workers cannot import those of a module that is run as a script."""


def look_up(state):
    table = state["table"]
    return {"found": int(table[state["item"] % len(table)])}


def forget(state):
    return {"found": None}


def double(state):
    return {"doubled": state["found"] * 2}


def add_up(state, for_each):
    return {"sum": sum(result["output"]["doubled"] for result in for_each["results"])}
