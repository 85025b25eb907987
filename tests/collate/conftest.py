import pytest

from slabloader.collate._views import use_exchange_api
from tests.collate.helpers import as_list, as_stream


@pytest.fixture(params=[as_list, as_stream], ids=["list", "stream"])
def collate(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["exchange", "attributes"])
def either_reader(request):
    if use_exchange_api(request.param) != request.param:
        pytest.skip("this torch has no DLPack exchange API")
    yield
    use_exchange_api(True)
