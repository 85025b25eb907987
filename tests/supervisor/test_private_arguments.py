"""A command's arguments can be secrets."""

import stat

import pytest


@pytest.mark.parametrize("command", ["hangs", "python train.py --token=secret", "TOKEN=secret"])
def test_only_the_owner_can_read_arguments(programs, command):
    (logs := programs.folder / "logs").mkdir()
    (logs / "events.jsonl").touch()
    (logs / "events.jsonl").chmod(0o644)
    script = "import setproctitle; in_fork(lambda: (setproctitle.setproctitle(' '.join(sys.argv)), rest()))\n"
    words = [*programs.python(script, "heartbeat(); rest()"), "--token=secret", "--key", "secret"]
    done = programs.run("--heartbeat-timeout 0.2 --log-dir logs", words if command == "hangs" else [command])
    assert "secret" not in done.finish().err  # which a scheduler keeps in a file of its own
    assert ("train.py" in done.err) == (command == "hangs")
    modes = {stat.S_IMODE(path.stat().st_mode) for path in logs.iterdir() if "secret" in path.read_text()}
    assert modes == {0o600} or (command != "hangs" and not modes)
