import pytest

from slabloader import DataLoader


class Heavy(list):
    def state_dict(self):
        return {"data": bytes(33 << 20)}

    def load_state_dict(self, state):
        pass


class Declined(Heavy):
    state_dict = None


@pytest.mark.parametrize(("kind", "warnings"), [(Heavy, 1), (Declined, 0)])
def test_a_state_that_may_be_the_data_is_reported_once(kind, warnings, caplog):
    with DataLoader(kind(range(4)), 2, num_workers=1) as loader:
        assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1], [2, 3]] * 2
    assert caplog.text.count("state_dict() is over 32 MiB") == warnings
