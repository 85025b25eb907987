"""Each probe falls back to a slower way with the same results, so only these tests see one fail."""

import os
import platform
from pathlib import Path

import pytest
import torch

from slabloader.collate import tensor_layout
from slabloader.collate._columns import stack_natively
from slabloader.collate._views import kernel_name, reads_flags_in_place, uses_exchange_api
from slabloader.slabs import storage_layout

pytestmark = pytest.mark.native

HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
with_exchange_api = pytest.mark.skipif(not HAS_EXCHANGE_API, reason="flags are read in place only beside it")


def test_the_exchange_api_is_used_where_torch_has_it():
    assert uses_exchange_api() == HAS_EXCHANGE_API


@with_exchange_api
def test_plain_tensors_alone_are_read_without_asking_torch():
    numbers = torch.ones(2, dtype=torch.complex64)
    plain = [numbers, torch.ones(2, 3).T.clone(), torch.arange(3)]
    flagged = [numbers.conj(), numbers.conj().imag, torch.ones(2, requires_grad=True)]
    assert reads_flags_in_place() and all(map(reads_flags_in_place, plain))
    assert not any(map(reads_flags_in_place, flagged))


@with_exchange_api
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_probe_finds_the_same_words_whatever_mode_the_import_is_in(mode):
    with mode():
        found = tensor_layout.probe()
    assert all(found) and found == tensor_layout.probe()


def test_the_probe_gives_up_if_torch_does_not_tell_its_keys(monkeypatch):
    monkeypatch.setattr(tensor_layout, "dispatch_keys", lambda tensor: 0)
    assert tensor_layout.probe() == (0, 0, 0, 0)


def test_the_fields_that_let_a_storage_grow_are_found_in_any_mode():
    with torch.inference_mode(), torch.device("meta"):
        found = storage_layout.probe()
    assert all(found) and found == storage_layout.probe()


def test_plain_tensors_are_stacked_without_torch():
    assert stack_natively(None, [torch.ones(2), torch.zeros(2)]).tolist() == [[1, 1], [0, 0]]


@pytest.mark.skipif("SLABLOADER_KERNELS" in os.environ, reason="the kernels were chosen by hand")
def test_the_best_kernels_of_this_processor_are_chosen():
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    best = {"x86_64": "avx2" if has_avx2 else "sse2", "aarch64": "neon"}
    assert kernel_name() == best.get(platform.machine(), "portable")
