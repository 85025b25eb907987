"""The project's speed goals. Suites note theirs here, and a run ends with them. They are not published."""

from tools.benchmark.report import section, table

_rows = []


def at_least(what, ratio, goal):
    _note(what, ratio, f"at least {goal:g}x", ratio >= goal)


def at_most(what, ratio, goal):
    _note(what, ratio, f"at most {goal:g}x", ratio <= goal)


def _note(what, ratio, goal, is_met):
    _rows.append([what, f"{ratio:.2f}x", goal, "met" if is_met else "**missed**"])


def page():
    return section("Goals", table(("figure", "measured", "goal", ""), _rows)) if _rows else ""
