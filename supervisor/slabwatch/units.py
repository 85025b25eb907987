"""Sizes and times, as numbers or as people type them."""

_SIZES = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", start=1):
    _SIZES[_letter + "b"] = 1000**_power
    # A bare letter is binary, as it is for Docker, SLURM and ulimit.
    _SIZES[_letter] = _SIZES[_letter + "i"] = _SIZES[_letter + "ib"] = 1024**_power

_TIMES = {
    unit: seconds
    for seconds, units in (
        (0.001, ("ms", "msec", "millisecond", "milliseconds")),
        (1.0, ("", "s", "sec", "secs", "second", "seconds")),
        (60.0, ("m", "min", "mins", "minute", "minutes")),
        (3600.0, ("h", "hr", "hrs", "hour", "hours")),
        (86400.0, ("d", "day", "days")),
    )
    for unit in units
}

_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?"


def parse_size(value: object, name: str = "size") -> int:
    """Bytes, from a number or from text such as "2GiB" or "500 mb". kB is 1000; KiB and K are 1024."""
    expected = 'a number of bytes or text such as "2GiB" or "500 MB"'
    if not isinstance(value, str):
        return int(_number(value, name, expected))
    terms = _terms(value)
    if len(terms) != 1 or terms[0][1] not in _SIZES:
        raise ValueError(f"{name} must be {expected}, not {value!r}")
    digits, unit = terms[0]
    _checked(float(digits) * _SIZES[unit], value, name)
    return int(digits) * _SIZES[unit] if digits.isdigit() else round(float(digits) * _SIZES[unit])


def parse_time(value: object, name: str = "time") -> float:
    """Seconds, from a number, a timedelta or text such as "90 s", "1.5h", "1h30m" or "01:30:00"."""
    expected = 'a number of seconds or text such as "90s", "10m" or "1.5h"'
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if not isinstance(value, str):
        return float(_number(value, name, expected))
    clock = value.strip().split(":")
    if len(clock) == 2 and all(part.isdecimal() for part in clock):
        first, second = map(int, clock)
        raise ValueError(f'{name} is unclear: write {value!r} as "{first}m{second}s" or "{first}h{second}m"')
    if len(clock) == 3 and all(part.isdecimal() for part in clock):  # Schedulers write it so.
        return parse_time("{}h{}m{}s".format(*clock), name)
    terms = _terms(value)
    units = [unit for _, unit in terms]
    if not terms or not all(unit in _TIMES for unit in units) or (len(terms) > 1 and "" in units):
        raise ValueError(f"{name} must be {expected}, not {value!r}")
    return _checked(sum(float(digits) * _TIMES[unit] for digits, unit in terms), value, name)


def is_time_unit(word: str) -> bool:
    return bool(word) and word.lower() in _TIMES


def format_size(n: float) -> str:
    """Such as "512 B" or "1.5 GiB"."""
    if abs(n) < 1024:
        return f"{int(n)} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        n /= 1024
        if abs(n) < 1023.95 or unit == "PiB":
            break
    return f"{n:.1f} {unit}"


def format_time(seconds: float) -> str:
    """Such as "0.4s", "12s", "3m05s" or "2d04h"."""
    if seconds < 10:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _terms(text: str) -> list[tuple[str, str]]:
    """The (number, unit) pairs that make up all of the text, or none."""
    import re  # It is imported late, since importing this module has to be quick.

    term = re.compile(rf"\s*({_NUMBER})\s*([a-z]*)")
    rest = text.strip().lower().removeprefix("+")
    terms = []
    while rest and (match := term.match(rest)):
        terms.append((match[1], match[2]))
        rest = rest[match.end() :]
    return [] if rest else terms


def _number(value: object, name: str, expected: str) -> float:
    import numbers

    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {expected}, not {type(value).__name__} {value!r}")
    return _checked(int(value) if isinstance(value, numbers.Integral) else float(value), value, name)


def _checked(number: float, given: object, name: str) -> float:
    if not 0 <= number < 1e300:
        raise ValueError(f"{name} must be finite and not negative, not {given!r}")
    return number
