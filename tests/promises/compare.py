"""Compares JSON values. Today's code may add to what a release gave, but not take away."""

_ABSENT = object()


def lost_values(old, new, path=""):
    """List each value in `old` that `new` does not have in the same place."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            lost
            for key, value in old.items()
            for lost in lost_values(value, new.get(key, _ABSENT), f"{path}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list):
        return list(_lost_items(old, new, path))
    return [] if repr(old) == repr(new) else [f"{path} = {old!r}"]


def lost_keys(old, new):
    """List each key in `old`, at any depth, that `new` lacks or has with another type."""
    return sorted(_keys(old) - _keys(new))


def _lost_items(old, new, path):
    """Each old item needs a whole new item to itself, in order. Others may come between."""
    rest = new
    for number, item in enumerate(old):
        losses = [lost_values(item, other, f"{path}[{number}]") for other in rest]
        if [] in losses:
            rest = rest[losses.index([]) + 1 :]
        else:
            yield from min(losses, key=len, default=[f"{path}[{number}] = {item!r}"])


def _keys(value):
    found = list(_walk(value))
    types = {f"{path} is {_type_name(it)}" for path, it in found if it is not None}
    return types | {path for path, _ in found}


def _type_name(value):
    return "number" if type(value) in (int, float) else type(value).__name__


def _walk(value, path=""):
    """Yield every part of a value with its path. The items of a list share one path."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _walk(item, f"{path}[]")
