import pytest
import torch

from slabloader.collate._views import use_exchange_api
from tests.collate.helpers import as_list, as_stream


@pytest.fixture(params=[as_list, as_stream], ids=["list", "stream"])
def collate(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["exchange", "attributes"])
def either_reader(request):
    if request.param and not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no DLPack exchange API")
    assert use_exchange_api(request.param) == request.param
    yield
    use_exchange_api(True)
