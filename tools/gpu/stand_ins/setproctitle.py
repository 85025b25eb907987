"""For a machine that lacks the package. No check looks at a worker's title."""


def setproctitle(title: str) -> None:
    pass
