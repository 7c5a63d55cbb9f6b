"""Real ranks of torch.distributed, forked from a process that has only imported torch."""

import multiprocessing
import os
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

_LOOPBACK = "127.0.0.1"


def launch(size, program, *arguments):
    """What ``program(rank, *arguments)`` returns on each rank; None for a rank that was killed.

    Rank 0 hosts the store, as it does under ``init_method="env://"``.
    """
    context = multiprocessing.get_context("fork")
    ranks = []
    with socket.create_server((_LOOPBACK, 0)) as listener:
        for rank in range(size):
            receiver, sender = context.Pipe(duplex=False)
            details = (rank, size, listener, sender, program, arguments)
            ranks.append((context.Process(target=_run, args=details), receiver))
            ranks[-1][0].start()
            sender.close()
    try:
        return [_result(rank, receiver) for rank, (_, receiver) in enumerate(ranks)]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def _result(rank, receiver):
    try:
        result, failure = receiver.recv()
    except EOFError:
        return None
    if failure:
        raise RuntimeError(f"rank {rank} failed:\n{failure}")
    return result


def _run(rank, size, listener, sender, program, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    port, timeout = listener.getsockname()[1], timedelta(seconds=60)
    try:
        if rank:
            listener.close()
        # Left to itself, the store would listen on every interface.
        hosting = {} if rank else {"master_listen_fd": listener.detach()}
        store = dist.TCPStore(_LOOPBACK, port, size, rank == 0, timeout, **hosting)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        sender.send((program(rank, *arguments), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))
