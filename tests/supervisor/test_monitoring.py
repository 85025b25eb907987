"""`check` and `status --prometheus`."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from slabwatch.job import health, records
from tests.supervisor.programs import SLABWATCH, await_job, await_stopped, pid_of
from tests.supervisor.test_status import SAMPLE, plant

BEATS_UNTIL_TOLD = """
import select
from slabwatch import beats, progress
os.environ["RANK"] = "3"
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while not select.select([0], [], [], 0.01)[0]:
    progress(41)
    beats.batch_delivered(8, 0.001)
rest()
"""


def test_check_follows_a_job_through_its_states(programs, ask, monkeypatch):
    assert ask("check", "train")[0] == 1
    runner = programs.run("--heartbeat-timeout 0.5 --grace 1h", programs.python(BEATS_UNTIL_TOLD))
    await_job(lambda found: found["step"] == 41)
    assert ask("check", "train") == (0, "", "")
    for role, message in (("runner_pid", "is paused"), ("keeper_pid", "is not watched")):
        os.kill(pid := pid_of(role), signal.SIGSTOP)
        await_stopped(pid)
        code, _, err = ask("check", "train")
        os.kill(pid, signal.SIGCONT)
        assert (code, message in err) == (1, True)
    assert ask("check", "train")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(health, "STALE_S", 0)
        assert "has been stuck" in ask("check", "train")[2]
    runner.tell()
    await_job(lambda found: found["state"] == "stopping")
    code, _, err = ask("check", "train")
    assert code == 1 and "job 'train' hangs: no heartbeat from rank 3" in err
    assert ask("stop", "train", "--grace", "0")[0] == 0
    code, _, err = ask("check", "train")
    assert code == 1 and "is not running: hung" in err


def test_check_fails_between_attempts_and_after_a_success(programs, ask):
    programs.patched({"job.policy.FIRST_DELAY_S": 60}, "--restarts 1", ["false"])
    assert programs.run("", ["true"]).finish().code == 0
    await_job(lambda found: found["state"] == "restarting", "false")
    assert ask("check", "false") == (1, "", "slabwatch: job 'false' is restarting\n")
    assert ask("check", "true")[0] == 1


def samples(text):
    found = [each for family in text_string_to_metric_families(text) for each in family.samples]
    series = {(each.name.removeprefix("slabwatch_"), *each.labels.values()): each.value for each in found}
    assert len(series) == len(found)
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    return series


def test_the_metrics_of_a_running_job_and_of_one_that_ended(programs, ask):
    name = 'lr="0.1", {a\\n} é'
    plant()
    command = programs.python(BEATS_UNTIL_TOLD)
    programs.start(*SLABWATCH, "run", "--name", name, "--heartbeat-timeout", "auto", "--", *command)
    pid = str(await_job(lambda found: found["samples_per_s"], name)["job_pid"])
    found = samples(ask("status", "--prometheus")[1])
    expected = {
        ("job_state", name, "running"): 1,
        ("job_state", name, "hung"): 0,
        ("job_healthy", name): 1,
        ("job_step", name): 41,
        ("job_heartbeat_timeout_seconds", name): 600,
        ("job_restarts_total", name): 0,
        ("job_exit_code", name): None,
        ("rank_worker_restarts_total", name, "3", pid): 0,
        ("job_state", "resnet", "hung"): 1,
        ("job_healthy", "resnet"): 0,
        ("job_exit_code", "resnet"): 124,
        ("job_restarts_total", "resnet"): 1,
        ("job_end_time_seconds", "resnet"): 1767232800.5,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["rank_samples_per_second", name, "3", pid] > 0 < found["job_memory_bytes", name]


def test_any_name_in_a_record_stays_one_label_in_utf_8(programs, monkeypatch):
    names = ['a"\nslabwatch_job_healthy{name="b"} 1', "back\\slash\\", "学习", "学习", "\udcff"]
    for number, name in enumerate(names):
        plant(json.dumps(json.loads(SAMPLE.read_text()) | {"name": name}), name=f"copy{number}")
    plant("{", name="damaged")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = programs.ask("status", "--prometheus")
    assert done.code == 0 and str(Path(records.folder("damaged"))) in done.err
    assert {key[1] for key in samples(done.out)} == {*names[:-1], "\\udcff"}


def test_no_jobs_are_no_samples(ask):
    assert samples(ask("status", "--prometheus")[1]) == {}


@pytest.mark.parametrize("flag", ["--json", "--watch"])
def test_prometheus_goes_with_no_other_form(programs, flag):
    done = programs.ask("status", "--prometheus", flag)
    assert done.code and flag in done.err and not done.out
