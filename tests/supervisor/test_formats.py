"""Job records and job events, format 1. The fixtures never change.

They hold what the first release wrote, and in events-v1-optional.jsonl what format 1 has gained since.
"""

import json
import os
import re
import shutil
import signal
from pathlib import Path

from slabwatch.job import records
from slabwatch.job.snapshot import snapshot
from tests.leaks import wait_until
from tests.supervisor.programs import await_job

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
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if restart_count():
    say("ready")
else:
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.sendto(b"WATCHDOG=trigger", os.environ["NOTIFY_SOCKET"])
rest()
"""


def released_events(name="events-v1.jsonl"):
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()]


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


def test_the_optional_events_are_read_and_written_as_in_their_fixture(programs):
    (programs.folder / "logs").mkdir()
    names = ("events-v1.jsonl", "events-v1-optional.jsonl")
    damaged = '[]\n{"event": "timeout", "job": "train", "heartbeat_timeout_s": NaN}\n{"event": "timeo\n'
    earlier = "".join((FIXTURES / name).read_text() for name in names) + damaged
    (path := programs.folder / "logs/events.jsonl").write_text(earlier)
    command = programs.python("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(75))
        heartbeat(); rest()
    """)
    recalled = programs.run("--name train --heartbeat-timeout auto --log-dir logs", ["true"]).finish()
    assert (recalled.code, "starts at 20m00s" in recalled.err) == (0, True)

    path.unlink()
    runner = programs.run("--heartbeat-timeout auto:0.1 --log-dir logs", command)
    await_job(lambda found: found["state"] == "stopping")
    runner.signal(signal.SIGUSR1)
    runner.finish()
    written = [shape(event) for event in programs.events() if event["event"] in ("timeout", "end")]
    assert written == [shape(event) for event in released_events(names[1])]


def test_the_released_events_are_exactly_the_documented_ones():
    page = (Path(__file__).parents[2] / "docs/reference/jobs.md").read_text()
    section = page.partition("## Logs and events")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", line) for line in section.splitlines() if line.startswith("- ")]
    documented = {(kind, frozenset({*fields, *COMMON})) for kind, *fields in rows}
    assert {(event["event"], frozenset(event)) for event in released_events()} == documented
