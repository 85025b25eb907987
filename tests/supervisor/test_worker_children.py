"""What a worker's target starts: orphans, children that it waits for, pools and resource trackers."""

import glob
import os
import signal

import psutil
import pytest

from tests.leaks import has_subreapers, wait_until
from tests.supervisor.groups import ask, await_events, end
from tests.supervisor.programs import REPOSITORY, running

PRELUDE = f"""
sys.path.insert(0, {str(REPOSITORY)!r})
from slabwatch.workers import WorkerGroup
from tests.supervisor.groups import ask, await_events
from tests.supervisor import targets
"""


@pytest.mark.native
def test_orphans_are_reaped_and_the_targets_own_children_are_left_to_it(start):
    group = start()
    ask(group, 0, "start_child(7)")
    orphans = ask(group, 0, "leave_orphans(20)")
    assert len(orphans) == 20
    assert wait_until(lambda: not any(map(psutil.pid_exists, orphans)))
    assert ask(group, 0, "children[0].wait()") == 7


@pytest.mark.native
def test_the_loss_of_one_groups_supervisor_spares_the_orphans_of_another(start):
    first, second = start(), start()
    doomed, spared = (ask(group, 0, "start_daemons()") for group in (first, second))
    os.kill(ask(first, 0, "os.getpid()"), signal.SIGSTOP)
    os.kill(first.supervisor_pid, signal.SIGKILL)
    await_events(first)
    assert not any(map(running, doomed)) and all(map(running, spared))
    end(spared)


@pytest.mark.native
def test_daemons_end_even_if_their_worker_and_its_supervisor_are_killed_together(start):
    group = start()
    worker, daemons = ask(group, 0, "os.getpid()"), ask(group, 0, "start_daemons()")
    os.kill(group.supervisor_pid, signal.SIGSTOP)
    os.kill(worker, signal.SIGKILL)
    os.kill(group.supervisor_pid, signal.SIGKILL)
    await_events(group)
    assert not any(map(running, daemons))


@pytest.mark.skipif(not has_subreapers(), reason="without tags, it takes a subreaper")
def test_a_worker_that_cannot_be_tagged_still_owns_its_orphans(programs):
    script = """
        import resource
        from slabwatch import linux
        resource.setrlimit(10, (1000, 1000))  # RLIMIT_LOCKS
        group = WorkerGroup(targets.serve, 2, start_method="fork", title="test")
        daemons = [pid for index in range(2) for pid in ask(group, index, "start_daemons()")]
        group.kill(0)
        await_events(group)
        say(*(linux.start_time(pid) is not None for pid in daemons))
    """
    assert programs.start(*programs.python(PRELUDE, script)).finish().out == "False False True True\n"


POOLS = {
    "joblib": "import joblib; joblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(4))",
    "futures": "import concurrent.futures as f; pool = f.ProcessPoolExecutor(1); pool.submit(int).result()",
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_worker_with_an_open_pool_ends_by_itself_and_leaves_no_files(programs, pool):
    script = f"""
        def work(context):
            say(os.getpid())
            exec({POOLS[pool]!r}, globals())

        group = WorkerGroup(work, 1, start_method="fork", title="test")
        say(await_events(group)[0].describe())
    """
    done = programs.start(*programs.python(PRELUDE, script)).finish(timeout=40)
    pid, ending = done.out.splitlines()
    assert (ending, done.err) == ("exited with code 0", "")
    assert glob.glob(f"/dev/shm/*loky-{pid}-*") + glob.glob(f"/dev/shm/joblib_*_{pid}_*") == []


def test_only_the_workers_own_exit_functions_run_in_it(programs):
    script = """
        import atexit
        atexit.register(say, "trainer")
        group = WorkerGroup(lambda _: atexit.register(say, "worker"), 1, start_method="fork", title="test")
        await_events(group)
    """
    assert programs.start(*programs.python(PRELUDE, script)).finish().out == "worker\ntrainer\n"


def test_a_killed_workers_resource_tracker_gets_to_delete_its_shared_memory(programs):
    script = """
        from multiprocessing.shared_memory import SharedMemory
        from slabwatch import linux

        def work(context):
            memory = SharedMemory(create=True, size=1)
            os.write(context.fd, memory.name.encode())
            rest()

        linux.KILL_TIMEOUT_S = 30  # so that a busy machine cannot cut the tracker short
        group = WorkerGroup(work, 1, start_method="fork", title="test")
        path = "/dev/shm/" + os.read(group.channel(0), 99).decode()
        say(os.path.exists(path))
        group.kill(0)
        await_events(group)
        say(os.path.exists(path))
    """
    assert programs.start(*programs.python(PRELUDE, script)).finish().out == "True\nFalse\n"
