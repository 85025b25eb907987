"""The slower tests of a torch that lacks private names. tests/test_missing_names.py has the others."""

import pytest

from tests.test_missing_names import BEFORE, SHARES, check_torches, names, said_by


@pytest.mark.timeout(600)
def test_each_missing_name_has_a_fallback_and_one_warning():
    """Each name, and each private class or module that holds one, is renamed in turn."""
    owners = {path.rpartition(".")[0] for path in names()}
    paths = {*names(), *(owner for owner in owners if "._" in owner)}
    check_torches(*([path] for path in sorted(paths)))


def test_a_program_has_wrapped_get_worker_info():
    wrapping = "torch.utils.data.get_worker_info = lambda: held_since_before()"
    assert "private names" not in said_by("-c", BEFORE + wrapping + SHARES)


def test_a_rank_of_multiprocessing_warns_and_its_spawned_workers_do_not(tmp_path):
    program = """
import torch
del torch.utils.data._utils.worker.WorkerInfo
import slabloader

def rank():
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    assert len(list(slabloader.DataLoader(Nested(), **options))) == 1

class Nested:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return slabloader.Collator()([index])

if __name__ == "__main__":
    process = torch.multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    process.join()
    exit(process.exitcode)
else:
    slabloader.Collator()
"""
    (tmp_path / "ranks.py").write_text(program)
    assert said_by(tmp_path / "ranks.py").count("lacks private names") == 1
