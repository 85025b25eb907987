"""`status`, `stacks` and `stop`, and the records that they read."""

import json
import os
import select
import shutil
import signal
import stat
from pathlib import Path

import pytest

from slabwatch import linux, stacks
from slabwatch.errors import CommandError
from slabwatch.job import records, report
from tests.supervisor.programs import SLABWATCH, await_job, job, pid_of, running

SAMPLE = Path(__file__).parent / "fixtures/record-v1.json"

RANKS = """
from slabwatch import beats
from slabwatch.workers import WorkerGroup

def work(context):
    context.heartbeat[0] += 1
    say("working")
    os.read(context.fd, 1)

def rank():
    os.environ["RANK"] = str(number)
    group = WorkerGroup(work, 2, start_method="fork", title="loader")
    group.note_restart(1, "was [red]killed\\x1b[2J")
    began = time.monotonic()
    while True:
        time.sleep(0.01)
        elapsed = time.monotonic() - began
        began += elapsed
        beats.batch_delivered(round(elapsed * 10_000), elapsed / 4)

for number in range(2):
    in_fork(rank)
rest()
"""


def plant(text=None, **changes):
    record = json.loads(SAMPLE.read_text()) | changes
    os.makedirs(records.root(), 0o700, exist_ok=True)
    os.makedirs(folder := records.folder(record["name"]), 0o700, exist_ok=True)
    Path(folder, "record.json").write_text(json.dumps(record) if text is None else text)


def test_ranks_and_workers_with_their_speed_and_stacks(programs, ask):
    runner = programs.run("", programs.python(RANKS))
    assert [runner.line() for _ in range(4)] == ["working"] * 4
    await_job(lambda found: sum(bool(rank["samples_per_s"]) for rank in found["ranks"]) == 2)
    [found] = json.loads(ask("status", "--json")[1])
    assert found["samples_per_s"] == pytest.approx(20_000, rel=0.5)
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1]
    for rank in found["ranks"]:
        assert rank["wait_share"] == pytest.approx(0.25, rel=0.5)
        assert rank["restarts"] == 1 and rank["memory_bytes"] > 0 and rank["last_beat_s"] < 5
        assert [(each["state"], each["restarts"]) for each in rank["workers"]] == [("idle", 0), ("idle", 1)]
    table = ask("status")[1]
    assert (table.count("  rank "), table.count("    worker ")) == (4, 4)
    assert r"worker 1 was [red]killed\x1b[2J" in table
    groups = ask("stacks", "train")[1].split("=== ")
    [workers] = [group for group in groups if "in work\n" in group]
    assert workers.startswith("4 processes") and "loader worker 1" in workers
    assert ask("stop", "train")[0] == 0
    assert runner.finish().code == 143


def test_the_odd_stack_out_comes_first_and_processes_without_one_last(programs, monkeypatch):
    pids = [programs.start("cat").pid for _ in range(4)]
    found = dict(zip(pids, ["", "common", "common", "odd"], strict=True))
    monkeypatch.setattr(stacks, "take", lambda _: found)
    sections = report.stacks_below(os.getpid()).split("\n\n")
    assert [section.splitlines()[-1].split()[-1] for section in sections] == ["odd", "common", "cat"]


def test_watch_refreshes_until_ctrl_c(programs):
    watcher = programs.start(*SLABWATCH, "status", "--watch", "--json")
    assert watcher.line() == "[]"
    plant()
    while not (jobs := json.loads(watcher.line())):
        pass
    watcher.signal(signal.SIGINT)
    assert (jobs[0]["name"], watcher.finish().code, watcher.err) == ("resnet", 0, "")


def test_stop_takes_its_own_grace_and_frees_the_name(programs, ask):
    command = ["sh", "-c", "trap '' TERM; echo ready; sleep 60"]
    runner = programs.run("--name one --restarts 3 --grace 1h", command)
    assert runner.line() == "ready"
    refused = programs.run("--name one", ["true"]).finish()
    assert refused.code == 125 and "is running" in refused.err
    pid = pid_of("job_pid", "one")
    assert ask("stop", "one", "--grace", "50 ms")[0] == 0
    assert not running(pid)
    os.close(records.claim("one"))
    assert runner.finish().code == 137
    assert "already ended" in ask("stop", "one")[1]


def test_default_names_do_not_collide_and_everything_is_private(programs):
    for _ in range(2):
        assert programs.run("", programs.python("say('ready'); rest()"), umask=0).line() == "ready"
    assert records.names() == ["train", "train-2"]
    paths = [Path(records.root()), *Path(records.root()).rglob("*")]
    assert any(path.is_socket() for path in paths)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}


def test_a_folder_too_deep_for_a_socket_still_works(programs, monkeypatch, ask):
    monkeypatch.setenv("SLABWATCH_DIR", str(programs.folder / ("deep" * 30)))
    runner = programs.run("", programs.python("say('ready'); rest()"))
    assert runner.line() == "ready"
    assert (ask("stop", "train")[0], runner.finish().code) == (0, 143)


@pytest.mark.parametrize("stale", ["keeper_started", "boot_id"])
def test_a_stale_record_never_reaches_the_process_that_has_its_pid(programs, ask, stale):
    bystander = programs.start("cat")
    pids = dict.fromkeys(("keeper_pid", "runner_pid", "job_pid"), bystander.pid)
    identity = {"keeper_started": linux.start_time(bystander.pid), "boot_id": linux.boot_id()}
    del identity[stale]
    plant(state="running", ended=None, socket=str(programs.folder / "gone"), **pids, **identity)
    assert job("resnet")["state"] == "lost"
    assert (ask("stop", "resnet", "--grace", "0")[0], ask("stacks", "resnet")[0]) == (0, 1)
    assert not select.select([bystander.popen.stdout], [], [], 0)[0]
    assert bystander.finish(stdin=b"alive").out == "alive"


def test_the_sample_record_is_read_and_has_the_fields_written_today(programs, ask):
    plant()
    table = ask("status", "resnet")[1]
    assert "1/1" in table and "after 2h00m: hung: no heartbeat from rank 3" in table
    assert "restart 1: killed by SIGKILL" in table
    programs.run("", ["true"]).finish()
    assert records.load("true").keys() == json.loads(SAMPLE.read_text()).keys()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 2}, "has format 2"),
        ({"text": '{"version": 1, "na'}, "damaged"),
        ({"text": "[]"}, "damaged"),
        ({"keeper_pid": "7"}, "damaged"),
        ({"restarts": [3]}, "damaged"),
        ({"started": float("nan")}, "damaged"),
        ({"ended": float("inf")}, "damaged"),
        ({"started": -(10**400)}, "damaged"),
        ({"restarts": [{"time": float("nan"), "reason": ""}]}, "damaged"),
        ({"text": SAMPLE.read_text().replace("30.0", "1e999")}, "damaged"),
        ({"text": "[" * 100_000}, "damaged"),
        ({"runner_pid": 2**40}, "damaged"),
    ],
)
def test_a_bad_record_is_named_and_hides_no_other(ask, damage, message):
    plant(name="good")
    plant(**damage)
    code, out, err = ask("status")
    assert code == 0 and "good" in out and message in err
    assert ask("stop", "resnet")[0] == 1


@pytest.mark.parametrize(
    ("victim", "signum"), [("runner_pid", signal.SIGTERM), ("keeper_pid", signal.SIGKILL)]
)
def test_a_job_whose_folder_was_deleted_leaves_the_next_of_its_name_alone(programs, ask, victim, signum):
    old = programs.run("", ["sleep", "60"])
    pid, address = pid_of(victim, "sleep"), records.load("sleep")["socket"]
    shutil.rmtree(records.folder("sleep"))
    new = programs.run("", ["sleep", "61"])
    pid_of("job_pid", "sleep")
    record = records.load("sleep")
    assert record["socket"] != address  # where the old job's beats go
    os.kill(pid, signum)
    old.finish()
    assert records.load("sleep") == record
    assert (ask("stop", "sleep")[0], new.finish().code) == (0, 143)


def test_an_unknown_name_lists_the_known(ask):
    assert "No jobs" in ask("status")[1]
    plant()
    assert ask("status", "ResNet") == (1, "", "slabwatch: no job is named 'ResNet'. There are: 'resnet'\n")


@pytest.mark.parametrize(
    "name", ["", " ", ".", "..", "../x", "/etc", "a/b", "-x", "a\nb", "\x1b[2J", "é" * 61]
)
def test_a_name_cannot_escape_the_folder_or_the_table(name):
    with pytest.raises(CommandError, match="name"):
        records.folder(name)


@pytest.mark.parametrize(
    ("typed", "name"),
    [(" my run\r\n", "my run"), ("lr=1e-3,[b]", "lr=1e-3,[b]"), ("cafe\u0301", "café"), ("学习", "学习")],
)
def test_names_as_people_type_them(ask, typed, name):
    plant(name=name)
    assert ask("status", typed)[1].splitlines()[1].startswith(name)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["torchrun", "--x=a.py", "src/train.py"], "train"),
        (["/bin/sh", "-c", "python a.py"], "sh"),
        (["."], "job"),
    ],
)
def test_default_names(command, name):
    assert records.default_name(command) == name


def test_a_folder_that_others_control_or_that_holds_other_files_is_refused(programs, monkeypatch):
    (programs.folder / "data").mkdir()
    (programs.folder / "data/precious").touch()
    monkeypatch.setenv("SLABWATCH_DIR", str(programs.folder))
    with pytest.raises(CommandError, match="not a job's"):
        records.claim("data")
    (programs.folder / "link").symlink_to("data")
    (programs.folder / "data").chmod(0o777)
    for name in ("link", "data"):
        monkeypatch.setenv("SLABWATCH_DIR", str(programs.folder / name))
        with pytest.raises(CommandError, match="cannot hold job records"):
            records.names()


@pytest.mark.parametrize(
    "words", [("status", "a", "\x1b[2J"), ("run", "--log-dir", "/dev/null/\x1b[2J", "true")]
)
def test_errors_do_not_pass_escapes_to_the_terminal(programs, words):
    assert "\\x1b[2J" in programs.ask(*words).err


def test_status_copes_with_an_output_that_is_gone(programs):
    closed = programs.start("sh", "-c", '"$@" >&-', "sh", *SLABWATCH, "status").finish()
    assert (closed.code, closed.err) == (0, "")
    full = programs.start(
        "sh", "-c", 'PYTHONUNBUFFERED= "$@" >/dev/full', "sh", *SLABWATCH, "status"
    ).finish()
    assert (full.code, full.err.count("No space left")) == (1, 1)
    reader, writer = os.pipe()
    os.close(reader)
    unread = programs.start(*SLABWATCH, "status", stdout=writer)
    os.close(writer)
    assert (unread.finish().code, unread.err) == (141, "")
