"""The count of each pass's batches. tests/frameworks has the cases with real loaders."""

from tests.supervisor.programs import await_job

RANKS = """
from slabwatch import beats

class Loader:
    pass

def rank():
    os.environ["RANK"] = str(number)
    training = beats.begin_pass(loader := Loader())
    for _ in range(3 if number else 4):
        beats.batch_delivered(1, 0.0, training)
        for _ in range(20):  # more short passes within it than a row has places for
            beats.end_pass(beats.begin_pass(loader))
    beats.end_pass(training if number else None)
    rest()

for number in range(3):
    in_fork(rank)
sys.exit(int(input()))
"""
COUNTS = "the ranks had unequal numbers of batches: ranks 1, 2 had 3; rank 0 had 4 so far"


def test_status_and_the_outcome_of_a_failure_give_unequal_counts(programs, ask):
    runner = programs.run("", programs.python(RANKS))
    await_job(lambda found: found["unequal_batches"] == COUNTS)
    assert COUNTS in ask("status")[1]
    assert runner.finish(stdin=b"1").code == 1
    assert COUNTS in runner.err and COUNTS in ask("status")[1]
