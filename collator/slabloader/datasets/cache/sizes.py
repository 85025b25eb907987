"""The size of a cache, as a user gives it."""

from slabwatch.units import parse_size


def cache_size(max_bytes: int | str, owner: str, name: str) -> int:
    size = parse_size(max_bytes, name)
    has_unit = isinstance(max_bytes, str) and max_bytes.rstrip()[-1].isalpha()
    if not has_unit and 0 < float(max_bytes) < 1024:
        raise ValueError(
            f"{owner}: {name}={max_bytes!r} would be a number of bytes, too few to be meant. "
            f'Add the unit, as in "{float(max_bytes):g}GiB".'
        )
    return size
