"""`slabloader run`, as a real process. Few of these import torch, which takes seconds."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from slabloader.cli import no_loader, run
from tests.cli.conftest import QUICK
from tests.supervisor.programs import SLABWATCH, await_job

RUN = (sys.executable, "-m", "slabloader", "run")
RELEASED_REPORT = (Path(__file__).parents[1] / "fixtures/report-1.jsonl").read_text()
EARLIER = '{"version": 1, "pid": 1, "rank": 0, "loader": "DataLoader", "accelerated": true}\n'

MIRROR = """
import json
status = [line for line in open("/proc/self/status") if line.startswith(("SigIgn", "SigBlk", "Cpus_"))]
environment = {**os.environ, "PYTHONPATH": "", "SLABLOADER_RUN": ""}
own = sys.argv, sys.path, __name__, sys.stdin.read(), os.listdir("/proc/self/fd"), "torch" in sys.modules
status.append(open(f"/proc/self/task/{os.getpid()}/children").read())
print(json.dumps([*own, status, environment]))
print("to stderr", file=sys.stderr)
sys.exit(7)
"""


@pytest.mark.parametrize("form", ["script", "command"])
def test_the_script_sees_and_leaves_what_it_would_without_it(programs, form, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")  # under which importing torch binds a process to one core
    python, script = programs.python(MIRROR)
    arguments = ("--quiet", "--", "two words", "", "-h", "--report")
    start = (*RUN, script) if form == "script" else (*RUN, "--", python, script)
    plain, ours = (
        programs.start(*each, *arguments).finish(stdin=b"in") for each in ((python, script), start)
    )
    assert (ours.code, json.loads(ours.out)) == (7, json.loads(plain.out))
    assert ours.err.startswith("to stderr\nslabloader: The command has ended") and ours.err.count("\n") == 2


def test_the_command_takes_over_the_process_and_its_signals(programs):
    program = programs.start(*RUN, "--", "sh", "-c", "echo $$; read line")
    assert program.line() == str(program.pid)
    program.signal(signal.SIGPIPE)  # which the Python before it ignored
    assert program.finish().code == -signal.SIGPIPE


@pytest.mark.parametrize("is_quiet", [False, True])
def test_a_run_that_met_no_loader_says_so_even_behind_a_replaced_path(programs, is_quiet):
    script = programs.python("pass")
    launcher = ("env", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}")
    ended = programs.start(*RUN, *["--quiet"] * is_quiet, "--", *launcher, *script).finish()
    assert ended.code == 0 and ("no torch DataLoader was seen" in ended.err) != is_quiet


def test_a_python_that_needs_no_torch_imports_nothing_more(programs):
    script = programs.python("say(*sorted(sys.modules))")
    plain, ours = (programs.start(*start, *script).finish().out.split() for start in ((), (*RUN, "--")))
    assert set(ours) - set(plain) <= {"sitecustomize"} and "os" in ours


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "nothing to run"),
        (["missing.py"], 2, "'missing.py' does not exist"),
        (["--", "no-such-program"], 127, "command not found"),
        (["--", "python", "-I", "a.py"], 2, "skips the start-up file"),
        (["a.ipynb"], 2, "slabloader.install()"),
        (["--on-error", "ignore", "true"], 2, "invalid choice"),
        (["--cache", "lots", "true"], 2, 'such as "2GiB"'),
        (["--sample-timeout", "0", "true"], 2, "more than zero"),
        (["--report", "train.py", "true"], 2, "needs a file to write"),
        (["--report", "no/folder/a.jsonl", "true"], 2, "cannot be written"),
    ],
)
def test_what_cannot_be_run_is_explained(command, started, words, code, message):
    result = command("run", *words)
    assert (result.code, started) == (code, []) and message in result.err


@pytest.fixture
def started(monkeypatch):
    """The commands that `run` would have become."""
    commands = []
    monkeypatch.setattr(run, "become", lambda command, _: commands.append(command))
    monkeypatch.setattr(no_loader, "watch", lambda: None)
    return commands


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("", {}),
        ("--fast-samples OFF --cache 2G", {"fast_samples": False, "cache": 2 << 30}),
        ("--fast-samples=on --cache 500MB", {"fast_samples": True, "cache": 500_000_000}),
        ("--fast-samples verify --prefetch-factor 8", {"fast_samples": "verify", "prefetch_factor": 8}),
    ],
)
def test_flags_become_the_keywords_of_install(command, monkeypatch, words, options):
    variables = {}
    monkeypatch.setattr(run, "become", lambda _, given: variables.update(given))
    assert command("run", "--quiet", *words.split(), "true").code == 0
    assert json.loads(variables["SLABLOADER_RUN"])["options"] == options


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("train.sh foo", 2, "not an earlier report"),
        ("train.sh true", 2, "not an earlier report"),
        ("train.sh", 2, "not an earlier report"),
        ("metrics.jsonl -- true", 2, "not an earlier report"),
        ("mixed.jsonl -- true", 2, "not an earlier report"),
        ("sh train.sh", 2, "give ./sh"),
        ("- true", 2, "/dev/stdout"),
        ("old.jsonl no-such-program", 127, "command not found"),
        ("new.jsonl no-such-program", 127, "command not found"),
        ("old.jsonl missing.py", 2, "does not exist"),
        ("old.jsonl ./metrics.jsonl", 126, "not executable"),
        ("old.jsonl ./train.sh", 127, "#! line"),
    ],
)
def test_a_refused_report_touches_no_file(command, started, tmp_path, words, code, message):
    files = {"train.sh": "#!/no/shell\n", "metrics.jsonl": '{"version": 1}\n', "old.jsonl": EARLIER}
    files["mixed.jsonl"] = EARLIER + "my notes\n"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "train.sh").chmod(0o755)
    result = command("run", "--report", *words.split())
    assert (result.code, started) == (code, []) and message in result.err
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == files


@pytest.mark.parametrize("before", [None, "", RELEASED_REPORT, EARLIER * 2, EARLIER + EARLIER[:30]])
def test_a_new_or_earlier_report_is_emptied(command, started, tmp_path, before):
    if before is not None:
        (tmp_path / "test").write_text(before)
    assert command("run", "--report", "test", "--", "true").code == 0
    assert started == [["true"]] and (tmp_path / "test").read_text() == ""


@pytest.mark.parametrize("start", ["", "--quiet", "--on-error skip", "--on-error=skip", "--"])
def test_a_module_is_run_by_this_python(command, started, start):
    assert command("run", *start.split(), "-m", "pkg", "--quiet", "--", "-m").code == 0
    assert started == [[sys.executable, "-m", "pkg", "--quiet", "--", "-m"]]


@pytest.mark.parametrize(
    "flags", ["-X dev -I", "-Xdev -E", "-uW ignore -S", "-RI", "-Im pkg", "--check-hash-based-pycs never -I"]
)
def test_a_flag_that_skips_the_start_up_file_is_found_among_others(command, started, flags):
    assert "skips the start-up file" in command("run", "python", *flags.split(), "a.py").err


@pytest.mark.parametrize("words", ["a.py -I", "-m pkg -I", "-mIS", "-c pass -S", "-W I -WIGNORE", "- -I"])
def test_one_that_is_not_pythons_passes(command, started, words):
    assert command("run", "python", *words.split()).code == 0 and started


def test_pythons_options_are_shown_their_place(command, started):
    assert "-- python -u train.py" in command("run", "-u", "a.py").err


FAMILY = """
import multiprocessing, torch

class Rows:
    def __len__(self): return 40
    def __getitem__(self, index):
        if index == 5:
            raise ValueError("a bad sample")
        if index == 9 and not os.path.exists("stuck"):
            open("stuck", "w").close()
            rest()
        return index

ONE_FORK = {"num_workers": 1, "multiprocessing_context": "fork"}

def train(rank):
    os.environ["RANK"] = str(rank)
    assert sum(map(len, torch.utils.data.DataLoader(Rows(), 4, **ONE_FORK))) == 39

if __name__ == "__main__":
    import sitecustomize
    say(sitecustomize.OWNER)
    train(0)
    for rank, method in enumerate(("fork", "spawn"), 1):
        child = multiprocessing.get_context(method).Process(target=train, args=(rank,))
        child.start(), child.join()
    say("done")
    sys.stdin.readline()
"""


def test_options_reach_every_process_beside_other_start_up_files(programs, monkeypatch):
    (own := programs.folder / "own").mkdir()
    (own / "sitecustomize.py").write_text(QUICK + "OWNER = 'the user'")
    monkeypatch.setenv("PYTHONPATH", str(own), prepend=os.environ.get("PYTHONPATH") and os.pathsep)
    (report := programs.folder / "all.jsonl").write_text(EARLIER)
    options = ("--on-error", "skip", "--sample-timeout", "1s", "--report", report.name)
    program = programs.start(
        *SLABWATCH, "run", "--name", "train", "--", *RUN, *options, programs.python(FAMILY)[1]
    )
    assert [program.popen.stdout.readline() for _ in range(2)] == [b"the user\n", b"done\n"]
    assert await_job(lambda job: any(each["samples"] == 39 for each in job["ranks"]))
    ended = program.finish(stdin=b"\n")
    rows = sorted(map(json.loads, report.read_text().splitlines()), key=lambda row: row["rank"])
    assert ended.code == 0 and len({row["pid"] for row in rows}) == 3
    assert [(row["rank"], row["version"], row["accelerated"], row["bad_samples"]) for row in rows] == [
        (rank, 1, True, 1) for rank in range(3)
    ]
    assert rows[0]["restarts"] >= 1 and "no torch DataLoader" not in ended.err
    assert "slabloader: Of 3 ranks, rank 0 waited longest" in ended.err  # It had the worker that hung.
    assert ended.err.count(" train.py:") == ended.err.count("slabloader: [rank 0] train.py:") == 1
    assert all(line.startswith(("slabloader: ", "slabwatch")) for line in ended.err.splitlines())


WAITING = """
import torch
class Remote:
    def __len__(self): return 32
    def __getitem__(self, index):
        time.sleep(0.02)
        return index
for batch in torch.utils.data.DataLoader(Remote(), 8, shuffle=True):
    pass
if "--die" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_advice_is_a_command_that_can_be_pasted(programs):
    script = programs.python(WAITING)[1]
    ended = programs.start(
        *RUN, "--profile", script, "two words", "--hub-token", "hf_x", "--max-tokens=5"
    ).finish()
    (line,) = [each for each in ended.err.splitlines() if " slabloader run " in each]
    words = shlex.split(line.removeprefix("slabloader:"))
    assert words[2] == "--concurrency" and words[-4:] == ["two words", "--hub-token", "...", "--max-tokens=5"]
    assert "Remote.__getitem__ (train.py:" in ended.err or sys.version_info < (3, 11)
    assert programs.start(*RUN, *words[2:]).finish().code == 0


def test_the_report_and_the_trace_survive_a_kill(programs):
    files = ("--report", "r.jsonl", "--trace", "t.json")
    ended = programs.start(*RUN, *files, programs.python(WAITING)[1], "--die").finish()
    (row,) = map(json.loads, (programs.folder / "r.jsonl").read_text().splitlines())
    assert ended.code == -signal.SIGKILL and row["batches"] == 4
    assert json.loads((programs.folder / "t.json").read_text())[0]["ph"] == "M"
    assert not list(programs.folder.glob("*.new"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--workers", "many"], "a number or auto"),
        (["--worker-memory-limit", "4"], "with its unit"),
        (["--loader", "train"], "expected a line"),
        (["--seeding", "torch", "--concurrency", "2"], "--concurrency needs --seeding sample"),
        (["--trace", "train.py"], "--trace needs a file of its own"),
        (["--trace", "."], "plain file"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(command, words, message):
    result = command("run", *words, "--", "true")
    assert result.code == 2 and message in result.err
