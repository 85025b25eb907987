"""Pickles of earlier releases name classes that `slabloader.huggingface` no longer defines."""

import pytest

from slabloader import huggingface, moved
from slabloader.integrations import huggingface as integration


@pytest.mark.parametrize("name", moved.MOVED["huggingface"])
def test_each_leads_to_its_class(name):
    assert getattr(huggingface, name) is getattr(integration, name)
