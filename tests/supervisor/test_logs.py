"""`--log-dir` and `--detach`, and that no failed or blocked write harms a job."""

import json
import re
import shlex
import subprocess

import pytest

from tests.supervisor.programs import SLABWATCH, await_job, job


def test_output_is_passed_on_and_kept_with_the_events(programs):
    script = "seq 30000; echo warning >&2; test $SLABWATCH_RESTART_COUNT = 1"
    done = programs.run("--restarts 1 --log-dir logs/new", ["sh", "-c", script]).finish()
    assert done.out == "".join(f"{number}\n" for number in range(1, 30001)) * 2
    assert done.err == "warning\nslabwatch: exited with code 1. Restart 1 of 1 in 0.25s.\nwarning\n"
    assert sorted((programs.folder / "logs/new/output.log").read_text()) == sorted(done.out + done.err)
    events = programs.events("logs/new")
    assert [(each["event"], each["attempt"], each.get("exit_code")) for each in events] == [
        *(("start", 0, None), ("exit", 0, 1), ("restart", 0, None)),
        *(("start", 1, None), ("exit", 1, 0), ("end", 1, 0)),
    ]


def test_one_destination_keeps_the_order_and_a_second_run_appends(programs):
    command = ["sh", "-c", "echo 1; echo 2 >&2; echo 3"]
    for _ in range(2):
        assert programs.run("--log-dir logs", command, stderr=subprocess.STDOUT).finish().out == "1\n2\n3\n"
    assert (programs.folder / "logs/output.log").read_text() == "1\n2\n3\n" * 2


def test_an_event_that_a_full_disk_tore_does_not_spoil_the_next(programs):
    (programs.folder / "logs").mkdir()
    (path := programs.folder / "logs/events.jsonl").write_text('{"version": 1, "ti')
    programs.run("--log-dir logs", ["true"]).finish()
    assert [json.loads(line)["event"] for line in path.read_text().splitlines()[1:]] == [
        "start",
        "exit",
        "end",
    ]


def test_a_full_log_disk_is_reported_once_for_each_file(programs):
    (programs.folder / "logs").mkdir()
    for name in ("output.log", "events.jsonl"):
        (programs.folder / "logs" / name).symlink_to("/dev/full")
    done = programs.run("--log-dir logs", ["seq", "50000"]).finish()
    assert (done.code, len(done.out.split())) == (0, 50000)
    assert done.err.count("No space left on device") == 2


def test_a_full_stdout_and_stderr_do_not_end_a_logged_job(programs):
    with open("/dev/full", "w") as full:
        assert programs.run("--log-dir logs", ["seq", "50000"], stdout=full, stderr=full).finish().code == 125
    kept, said = re.subn(r"slabwatch: .*\n", "", (programs.folder / "logs/output.log").read_text())
    assert (kept.split(), said) == ([str(number) for number in range(1, 50001)], 2)
    assert job("seq")["state"] == "finished"


@pytest.mark.parametrize(("stream", "own", "code"), [("stdout", 0, 125), ("stdout", 3, 3), ("stderr", 0, 0)])
def test_output_that_cannot_be_passed_on_is_reported_once(programs, stream, own, code):
    with open("/dev/full", "w") as full:
        command = ["sh", "-c", f"seq 50000; seq 50000 >&2; exit {own}"]
        done = programs.run("--log-dir logs", command, **{stream: full}).finish()
    message = f"cannot write to {stream} (No space left on device)"
    assert (done.code, done.err.count(message)) == (code, stream == "stdout")
    assert (programs.folder / "logs/output.log").read_text().count(message) == 1


def test_a_job_is_supervised_even_with_no_place_for_its_record(programs, monkeypatch):
    monkeypatch.setenv("SLABWATCH_DIR", "/dev/null/jobs")
    done = programs.run("--heartbeat-timeout 0.1", programs.python("heartbeat(); rest()")).finish()
    assert done.code == 124
    assert "The job goes on" in done.err and "in rest" in done.err
    assert programs.run("--detach", ["true"]).finish().code == 125


def test_a_job_is_not_detached_if_a_full_disk_would_lose_it(programs):
    (programs.folder / "jobs").mkdir(0o700)
    (programs.folder / "jobs/touch").mkdir()
    (programs.folder / "jobs/touch/record.json.new").symlink_to("/dev/full")
    done = programs.run("--detach", ["touch", "started"]).finish()
    assert done.code == 125 and "No space left" in done.err
    assert not (programs.folder / "started").exists()


def test_a_reader_that_has_gone_ends_the_job_as_it_would_have(programs):
    script = f"{shlex.join(SLABWATCH)} run --restarts 3 --log-dir logs yes | head -1"
    assert programs.start("sh", "-c", script).finish().out == "y\n"
    assert (job("yes")["exit_code"], job("yes")["restarts"]) == (141, [])


def test_a_hang_is_ended_while_nobody_reads_stderr(programs):
    command = programs.python("heartbeat()\nwhile True: os.write(2, bytes(4096))")
    runner = programs.run("--heartbeat-timeout 0.1", command)
    await_job(lambda found: found["state"] == "hung")
    assert runner.finish().code == 124
    assert "the job hangs" in runner.err


def test_detach_returns_at_once_and_lets_go_of_the_streams(programs):
    done = programs.run("--detach --log-dir logs", ["sleep", "60"]).finish()
    assert (done.code, done.out, job("sleep")["state"]) == (0, "sleep\n", "running")
    assert programs.ask("stop", "sleep").code == 0
    assert programs.events()[-1]["state"] == "stopped"


def test_detach_reports_a_command_that_cannot_run(programs):
    done = programs.run("--detach", ["no-such-program"]).finish()
    assert done.code == 127
    assert "command not found" in done.err
