"""Loaders on a terminal, and inside joblib's processes."""

import json
import subprocess
import sys

import pexpect

from tests.faults.helpers import skip_without_terminals

ON_A_TERMINAL = """
import getpass, pdb, signal, subprocess, sys, slabloader

def child(script):
    return subprocess.run(["sh", "-c", script]).returncode

def debug(path):
    debugger = pdb.Pdb(stdin=open(path), stdout=sys.stdout, nosigint=True)
    debugger.use_rawinput, secret = False, 6
    debugger.set_trace()
    return "debugged"

STEPS = [
    lambda: child("stty echo </dev/tty && echo from a child >/dev/tty"),
    lambda: child("echo press; until [ -e pressed ]; do sleep 0.01; done"),
    lambda: debug("/dev/tty"),
    lambda: debug("/dev/stdin"),
    lambda: getpass.getpass("word? "),
]
signal.signal(signal.SIGINT, lambda *_: open("pressed", "w").close())
for step in STEPS:
    print("got", *slabloader.DataLoader([step], None, num_workers=1, collate_fn=lambda step: step()))
"""

IN_JOBS = """
import json, joblib

def job(way, context):
    import multiprocessing, slabloader, torch

    class Squares:
        def __len__(self): return 4
        def __getitem__(self, index): return index * index

    slabloader.install()
    kind = slabloader.DataLoader if way == "drop-in" else torch.utils.data.DataLoader
    dataset = [0, 1, 4, 9] if context == "forkserver" else Squares()
    context = context and multiprocessing.get_context(context)
    return [batch.tolist() for batch in kind(dataset, 2, num_workers=1, multiprocessing_context=context)]

def jobs():
    return [job("installed", None), *(job("drop-in", context) for context in (None, "loky", "forkserver"))]

print(json.dumps(joblib.Parallel(2)([joblib.delayed(jobs)()])))
"""


def test_a_worker_can_use_the_terminal_and_ctrl_c_still_misses_its_children(tmp_path):
    skip_without_terminals()
    with pexpect.spawn(sys.executable, ["-c", ON_A_TERMINAL], cwd=tmp_path, encoding="utf-8") as program:
        program.timeout = 100
        program.expect_exact("from a child")
        program.expect_exact("got 0")
        program.expect_exact("press")
        program.sendintr()
        program.expect_exact("got 0")
        for _ in range(2):
            program.expect_exact("(Pdb)")
            program.sendline("p secret * 7")
            program.expect_exact("42")
            program.sendline("continue")
            program.expect_exact("got debugged")
        program.expect_exact("word? ")
        program.sendline("sesame")
        program.expect_exact("got sesame")
        assert "sesame" not in program.before
        program.expect(pexpect.EOF)


def test_a_loader_with_workers_in_a_joblib_job():
    output = subprocess.check_output([sys.executable, "-c", IN_JOBS], text=True, timeout=100)
    assert json.loads(output) == [[[[0, 1], [4, 9]]] * 4]
