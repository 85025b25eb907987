"""Job records and job events, format 1. The fixtures hold what the first release wrote, and never change."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

from slabwatch.job import records
from slabwatch.job.snapshot import snapshot
from tests.leaks import wait_until
from tests.supervisor.programs import REPOSITORY

FIXTURES = Path(__file__).parent / "fixtures"
COMMON = {"version", "time", "job", "event", "attempt"}

# `slabwatch run`, to which one process seems to have outlasted SIGKILL.
RUNNER = """
from slabwatch import cli, core
kill_all, survivors = core.Reaper.kill_all, [os.getpid()]
core.Reaper.kill_all = lambda reaper: kill_all(reaper) + [survivors.pop() for _ in survivors]
flags = "--restarts 1 --grace 0 --log-dir logs"
sys.exit(cli.main(["run", *flags.split(), "--", sys.executable, "train.py"]))
"""
# Its first attempt hangs and has to be killed, and its second waits to be stopped.
JOB = """
import socket
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if restart_count():
    say("ready")
else:
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.sendto(b"WATCHDOG=trigger", os.environ["NOTIFY_SOCKET"])
rest()
"""


def released_events():
    return [json.loads(line) for line in (FIXTURES / "events-v1.jsonl").read_text().splitlines()]


def run_through_every_event(programs):
    programs.python(JOB)
    runner = programs.start(*programs.python(RUNNER, name="runner"))
    assert runner.line() == "ready"
    runner.signal(signal.SIGUSR1)
    assert wait_until(lambda: '"signal"' in (programs.folder / "logs/events.jsonl").read_text())
    runner.signal(signal.SIGTERM)
    runner.finish()


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return [shape(each) for each in value[:1]] if isinstance(value, list) else type(value)


def test_the_released_record_is_read_whole(programs):
    os.close(records.claim("resnet"))
    shutil.copy(FIXTURES / "record-v1.json", Path(records.folder("resnet"), "record.json"))
    released = json.loads((FIXTURES / "record-v1.json").read_text())
    assert records.load("resnet") == released
    shown = snapshot(records.load("resnet"))
    hidden = {key for key, value in released.items() if shown.get(key, ...) != value}
    assert hidden == {"boot_id", "keeper_started", "socket"}


def test_todays_job_writes_the_same_events_and_the_same_record(programs):
    run_through_every_event(programs)
    written, released = programs.events(), released_events()
    assert [shape(event) for event in written] == [shape(event) for event in released]
    varying = ("time", "pid", "command", "stacks")
    for ours, theirs in zip(written, released, strict=True):
        assert {**ours, **dict.fromkeys(varying)} == {**theirs, **dict.fromkeys(varying)}
    record = json.loads(Path(records.folder("train"), "record.json").read_text())
    assert shape(record) == shape(json.loads((FIXTURES / "record-v1.json").read_text()))
    assert record["version"] == 1


def test_the_released_events_are_exactly_the_documented_ones():
    table = (REPOSITORY / "docs/slabwatch.md").read_text().split("| event | further fields |")[1]
    rows = [re.findall(r"`(\w+)`", row) for row in table.split("\n\n")[0].splitlines()[2:]]
    documented = {(kind, frozenset({*fields, *COMMON})) for kind, *fields in rows}
    assert {(event["event"], frozenset(event)) for event in released_events()} == documented
