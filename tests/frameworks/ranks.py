"""Runs a check in forked ranks, which cost no import and take the frameworks' global state with them."""

import functools
import multiprocessing
import multiprocessing.connection
import os
import socket
import traceback

import pytest
import torch


def in_ranks(count):
    """Decorates a test. With several ranks, each finds the environment that torchrun would give it."""

    def decorate(check):
        @functools.wraps(check)
        def test(*args, **kwargs):
            run_in_ranks(count, functools.partial(check, *args, **kwargs))

        return test

    return decorate


def run_in_ranks(count, check):
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks = {}
        try:
            for rank in range(count):
                report, theirs = context.Pipe(duplex=False)
                ranks[report] = context.Process(target=_rank, args=(check, rank, count, listener, theirs))
                ranks[report].start()
                theirs.close()
            waiting = list(ranks)
            while waiting:
                for report in multiprocessing.connection.wait(waiting):
                    waiting.remove(report)
                    if failure := report.recv():
                        pytest.fail(failure, pytrace=False)
        finally:
            for report, process in ranks.items():
                process.kill()  # the other rank of a failed one waits for ever
                process.join()
                process.close()
                report.close()


def _rank(check, rank, count, listener, report):
    try:
        torch.set_num_threads(1)  # OpenMP's threads are not forked
        if count > 1:
            _join(rank, count, listener)
        check()
        if count > 1:
            torch.distributed.barrier()
        report.send(None)
    except BaseException:
        report.send(f"rank {rank}: {traceback.format_exc()}")


def _join(rank, count, listener):
    host, port = listener.getsockname()
    environment = {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    environment.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK=0, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update({name: str(value) for name, value in environment.items()}, TORCHELASTIC_RUN_ID="test")
    fd = None if rank else listener.detach()
    # In torch 2.6, libuv cannot take over a listening socket.
    backend = {"use_libuv": False} if torch.__version__ < "2.16" else {}  # which has no other
    store = torch.distributed.TCPStore(host, port, count, not rank, master_listen_fd=fd, **backend)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)


def own_rank():
    return int(os.environ.get("RANK", 0))
