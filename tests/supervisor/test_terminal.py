"""`slabwatch run` under a real interactive shell on a real pseudo-terminal."""

import os
import shlex
import termios

import pexpect
import pytest

from tests.leaks import wait_until
from tests.supervisor.programs import SLABWATCH, TREE, await_job, job, outlast, running

COUNTS_INTERRUPTS = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
say("ready")
while True:
    say("interrupt from", signal.sigwaitinfo([signal.SIGINT]).si_pid)
"""


class Shell(pexpect.spawn):
    def run(self, flags, command):
        self.sendline(shlex.join([*SLABWATCH, "run", *flags.split(), "--", *command]))

    def exit_code(self):
        self.expect("prompt>")
        self.sendline("echo code=$?")
        self.expect(r"code=(\d+)")
        return int(self.match[1])


@pytest.fixture
def shell(programs):
    environment = {**os.environ, "PS1": "prompt>", "TERM": "dumb", "HISTFILE": os.devnull}
    arguments = ["--norc", "--noprofile", "--noediting", "-i"]
    shell = Shell("bash", arguments, env=environment, cwd=programs.folder, timeout=20, echo=False)
    shell.delaybeforesend = None
    shell.ptyproc.delayafterclose = 0.01
    shell.expect("prompt>")
    yield shell
    shell.close(force=True)


@pytest.mark.parametrize("flags", ["", "--log-dir logs"])
def test_the_job_has_the_terminal_and_pdb_works(programs, shell, flags):
    shell.setwinsize(31, 97)
    command = programs.python("""
        say(*map(os.isatty, range(3)), *os.get_terminal_size(1))
        secret = 6
        breakpoint()
        sys.exit(secret)
    """)
    shell.run(flags, command)
    shell.expect_exact("True True True 97 31\r\n")
    shell.expect_exact("(Pdb)")
    shell.sendline("secret = 42; print(secret + 1)")
    shell.expect("43")
    shell.sendline("continue")
    assert shell.exit_code() == 42


def test_ctrl_c_ends_the_job_with_no_restart(programs, shell):
    shell.run("--restarts 3", programs.python("try:\n say('ready'); rest()\nfinally:\n os._exit(1)"))
    shell.expect("ready")
    shell.sendintr()
    assert shell.exit_code() == 130
    assert (job()["state"], job()["exit_code"], job()["restarts"]) == ("stopped", 1, [])


@pytest.mark.parametrize(("code", "flags"), [(0, ""), (1, "--log-dir logs --on-event true")])
def test_ctrl_c_stops_a_shell_loop_whatever_the_job_exits_with(programs, shell, code, flags):
    command = programs.python(f"try:\n say('ready'); rest()\nfinally:\n os._exit({code})")
    once = shlex.join([*SLABWATCH, "run", *flags.split(), "--", *command])
    shell.sendline(shlex.join(["bash", "-c", f"for _ in 1 2; do {once}; touch went-on; done"]))
    shell.expect("ready")
    shell.sendintr()
    assert shell.expect(["ready", "prompt>"]) == 1
    assert not (programs.folder / "went-on").exists()


def test_one_ctrl_c_arrives_once_and_a_second_kills(programs, shell):
    shell.run("--log-dir logs", programs.python(TREE, COUNTS_INTERRUPTS))
    shell.expect(r"ready\s+ready")
    shell.sendintr()
    shell.expect("interrupt from 0")  # the kernel
    assert wait_until(lambda: programs.events()[-1]["event"] == "signal")
    assert shell.expect(["interrupt from", pexpect.TIMEOUT], timeout=0.2) == 1
    shell.sendintr()
    assert (shell.exit_code(), job()["exit_code"]) == (130, 137)


def test_ctrl_c_reaches_a_job_that_left_the_terminals_group(programs, shell):
    shell.run("", programs.python("os.setsid(); say('ready'); rest()"))
    shell.expect("ready")
    shell.sendintr()
    assert shell.exit_code() == 130


def test_ctrl_z_is_no_hang_and_fg_carries_on(programs, shell):
    command = programs.python("""
        import select
        heartbeat()
        say("ready")
        while not select.select([0], [], [], 0.01)[0]:
            heartbeat()
        say("read", input())
    """)
    shell.run("--heartbeat-timeout 0.4", command)
    shell.expect("ready")
    shell.sendcontrol("z")
    shell.expect("Stopped")
    shell.expect("prompt>")
    assert job()["state"] == "paused"
    outlast(0.4)
    shell.sendline("fg")
    await_job(lambda found: found["state"] == "running")
    shell.sendline("this")
    shell.expect("read this")
    assert shell.exit_code() == 0


def test_stop_ends_a_job_that_ctrl_z_paused(programs, shell):
    shell.run("", programs.python("say('ready'); rest()"))
    shell.expect("ready")
    shell.sendcontrol("z")
    shell.expect("Stopped")
    assert programs.ask("stop", "train").code == 0
    assert job()["exit_code"] == 143
    assert wait_until(lambda: not running(job()["runner_pid"]))


def test_a_closed_terminal_ends_a_job_unless_it_is_detached(programs, shell):
    shell.run("--detach --name far", programs.python("say('far away'); rest()", name="far"))
    assert shell.exit_code() == 0
    shell.run("--restarts 3", programs.python("say('ready'); rest()"))
    shell.expect("ready")
    shell.close(force=True)
    await_job(lambda found: found["state"] == "stopped")
    assert job("far")["state"] == "running"
    assert wait_until(lambda: (programs.folder / "jobs/far/output.log").read_text() == "far away\n")
    assert programs.ask("stop", "far").code == 0
    assert job("far")["outcome"] == "killed by SIGTERM after `slabwatch stop`"


def test_a_pdb_prompt_is_no_hang_but_silence_after_it_is(programs, shell):
    shell.run("--heartbeat-timeout 0.3", programs.python("import pdb\nheartbeat()\npdb.set_trace()\nrest()"))
    shell.expect_exact("(Pdb)")
    outlast(0.3)
    shell.sendline("p 6 * 7")
    assert shell.expect([r"42\s+\(Pdb\)", "hangs"]) == 0
    shell.sendline("continue")
    assert shell.exit_code() == 124


def test_a_killed_job_does_not_leave_the_terminal_raw(programs, shell):
    before = termios.tcgetattr(shell.child_fd)
    shell.run("", programs.python("import tty; tty.setraw(0); os.kill(os.getpid(), signal.SIGKILL)"))
    shell.expect("prompt>")
    assert termios.tcgetattr(shell.child_fd) == before
