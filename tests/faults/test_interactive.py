"""Ctrl-C in a real IPython on a pty, and an interrupt of a real Jupyter kernel."""

import json
import os
import subprocess
import sys

import pexpect

from tests.faults.helpers import skip_without_terminals
from tests.leaks import wait_until

SET_UP = """
import os, time, slabloader
class Slow:
    def __len__(self): return 8
    def __getitem__(self, index):
        while index == 3 and not os.path.exists("go"):
            open("waiting", "w").close()
            time.sleep(0.01)
        return index
loader = slabloader.DataLoader(Slow(), 2, num_workers=2, persistent_workers=True)
iterator = iter(loader)
next(iterator)
"""
WAIT = "print('wait' + 'ing', flush=True); next(iterator)"
GO_ON = "open('go', 'w').close(); print('got', [b.tolist() for b in iterator], len(list(loader)))"
EXPECTED = "got [[2, 3], [4, 5], [6, 7]] 4"

NOTEBOOK = """
import json, sys
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(kernel_name="python3")
seen = []

def run(code):
    def show(message):
        content = message["content"]
        seen.append(content.get("text") or content.get("ename"))
        if "waiting" in content.get("text", ""):
            manager.interrupt_kernel()
    client.execute_interactive(code, output_hook=show, stop_on_error=False, timeout=100)

try:
    for code in sys.argv[1:]:
        run(code)
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
print(json.dumps(list(filter(None, seen))))
"""


def test_ipython(tmp_path):
    skip_without_terminals()
    (tmp_path / "cell.py").write_text(SET_UP)
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor", "--no-confirm-exit"]
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    with pexpect.spawn(sys.executable, arguments, cwd=tmp_path, env=environment, encoding="utf-8") as shell:
        shell.timeout = 100
        shell.sendline("exec(open('cell.py').read())")
        shell.expect_exact("In [2]")
        assert wait_until((tmp_path / "waiting").exists)
        for prompt in ("In [3]", "In [4]"):
            shell.sendline(WAIT)
            shell.expect_exact("waiting")
            shell.sendintr()
            shell.expect_exact(prompt)
            assert shell.before.count("KeyboardInterrupt:") == 1
            assert "Process-" not in shell.before
        shell.sendline(GO_ON)
        shell.expect_exact(EXPECTED)
        shell.sendline("exit")
        shell.expect(pexpect.EOF)


def test_jupyter(tmp_path):
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [sys.executable, "-c", NOTEBOOK, SET_UP + "None", WAIT, WAIT, GO_ON]
    output = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    seen = "".join(json.loads(output.stdout)).split("\n")
    assert "".join(seen).endswith(2 * "waitingKeyboardInterrupt" + EXPECTED)
