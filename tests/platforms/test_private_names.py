"""Each of torch's private names, and each private class or module that holds one, is renamed in turn."""

import pytest

from tests.test_missing_names import check_torches, names


@pytest.mark.timeout(600)
def test_each_missing_name_has_a_fallback_and_one_warning():
    owners = {path.rpartition(".")[0] for path in names()}
    paths = {*names(), *(owner for owner in owners if "._" in owner)}
    check_torches(*([path] for path in sorted(paths)))
