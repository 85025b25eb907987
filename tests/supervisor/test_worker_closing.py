"""How long closing waits, what outlives it, and what a Ctrl-C changes."""

import os
import signal

import psutil
import pytest
from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL

from slabwatch import linux
from tests.leaks import wait_until
from tests.supervisor import targets
from tests.supervisor.groups import ask, await_events, end, tell
from tests.supervisor.programs import running
from tests.supervisor.test_worker_teardown import trainer as trainer

METHODS = ["fork", "spawn", "forkserver"]


def test_the_grace_is_torchs(start):
    assert start()._config.grace == MP_STATUS_CHECK_INTERVAL


def test_a_later_worker_has_the_graces_of_those_before_it_too(start, tmp_path):
    group = start(4, grace=0.25)
    for index in range(3):
        tell(group, index, "stuck_in_sleep()")
    tell(group, 3, f"time.sleep(0.4) or open({str(tmp_path / 'done')!r}, 'w').close()")
    assert wait_until(lambda: all(group.heartbeat(index)[1] for index in range(4)))
    group.close()
    assert (tmp_path / "done").exists()


def test_finalizers_and_threads_finish(start, tmp_path):
    group = start()
    ask(group, 0, f"finish_late({str(tmp_path)!r})")
    group.close()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["finalizer", "thread"]


@pytest.mark.native
@pytest.mark.parametrize("method", METHODS)
def test_a_keeper_holds_nothing_of_the_trainers_and_ends_with_the_last_orphan(start, method):
    with open(__file__):
        group = start(1, method)
    daemons, keeper = ask(group, 0, "start_daemons()"), psutil.Process(group.supervisor_pid)
    group.close()
    assert wait_until(lambda: "test keeper" in " ".join(keeper.cmdline()))
    assert all(map(running, daemons))
    assert not [path for path in linux.open_files(keeper.pid).values() if "memfd" in path or path == __file__]
    end(daemons)
    assert wait_until(lambda: not keeper.is_running())


def test_only_what_a_cleanly_ended_worker_started_stays(start):
    group = start(3, grace=0.3)
    clean, stuck, failed = (ask(group, index, "start_daemons()") for index in range(3))
    tell(group, 1, "stuck_in_sleep()")
    tell(group, 2, "os._exit(0)")
    await_events(group)
    assert wait_until(lambda: group.heartbeat(1)[1])
    group.close()
    assert all(map(running, clean)) and not any(map(running, stuck + failed))
    end(clean)


def test_so_does_that_of_a_worker_which_returns_early(start):
    group = start(2, target=targets.serve_once)
    daemons = ask(group, 0, "start_daemons()")
    await_events(group)
    group.kill(1)
    await_events(group)
    group.close()
    assert all(map(running, daemons))
    end(daemons)


@pytest.mark.parametrize(
    ("method", "ending"),
    [("fork", "pass"), *((method, "os.killpg(0, signal.SIGKILL)") for method in ("fork", "forkserver"))],
)
def test_it_ends_with_the_trainer(trainer, method, ending):
    script = f"""
        from tests.supervisor.groups import ask
        group = WorkerGroup(targets.serve, 1, start_method=sys.argv[1], title="test")
        daemons = ask(group, 0, "start_daemons()")
        group.close()
        say(*daemons); input(); {ending}
    """
    program = trainer(script, method)
    daemons = list(map(int, program.line().split()))
    assert all(map(running, daemons))
    program.tell()
    assert program.finish().err == ""
    assert wait_until(lambda: not any(map(running, daemons)))


IN_A_SAMPLE = """
        group = WorkerGroup(targets.serve, 2, start_method="fork", title="test", grace=1000{options})
        os.write(group.channel(0), b"{sample}\\n")
        while not group.heartbeat(0)[1]: time.sleep(0.001)
        """


@pytest.mark.parametrize("then", ["del group", "pass"], ids=["dropped", "at exit"])
def test_after_ctrl_c_a_sample_is_interrupted_and_may_tidy_up(trainer, then):
    script = IN_A_SAMPLE.format(options=", is_patient_at_exit=True", sample="sleep_and_tidy()")
    program = trainer(script + f"try: say('ready'); rest()\n        except KeyboardInterrupt: {then}")
    assert {program.line(), program.line()} == {"ready", "sleeping"}
    os.killpg(program.pid, signal.SIGINT)
    assert (program.finish().out, program.err) == ("tidied\n", "")


def test_a_trainers_own_handler_of_ctrl_c_lets_the_sample_finish(trainer):
    script = IN_A_SAMPLE.format(options="", sample="print(time.sleep(0.2))")
    handler = "signal.signal(signal.SIGINT, lambda *_: None)"
    assert trainer(handler + script + "os.killpg(0, signal.SIGINT); group.close()").finish().out == "None\n"


@pytest.mark.parametrize(("is_patient", "seconds", "out"), [(False, 60, ""), (True, 0.5, "None\n")])
def test_at_exit_a_sample_is_waited_for_only_on_request(trainer, is_patient, seconds, out):
    options = f", is_patient_at_exit={is_patient}"
    assert (
        trainer(IN_A_SAMPLE.format(options=options, sample=f"print(time.sleep({seconds}))")).finish().out
        == out
    )


ON_SIGTERM = "signal.signal(signal.SIGTERM, lambda *_: os.write(1, b'saved') and os._exit(0)) and None"


def test_a_worker_that_overstays_gets_sigterm(start, capfd):
    group = start(grace=0.3)
    ask(group, 0, ON_SIGTERM)
    tell(group, 0, "stuck_in_sleep()")
    assert wait_until(lambda: group.heartbeat(0)[1])
    group.close()
    assert capfd.readouterr().out == "saved"


@pytest.mark.parametrize("last", ["None", "time.sleep(60)"], ids=["idle", "busy"])
def test_so_does_one_that_still_runs_when_the_trainer_exits(trainer, last):
    script = f"""
        from tests.supervisor.groups import ask, tell
        group = WorkerGroup(targets.serve, 1, start_method="fork", title="test")
        ask(group, 0, {ON_SIGTERM!r})
        tell(group, 0, {last!r})
        while not group.heartbeat(0)[1] and group.heartbeat(0)[0] < 3: time.sleep(0.001)
    """
    assert trainer(script).finish().out == "saved"
