"""Processes joined by gloo on the loopback interface, which run functions of the test modules."""

import multiprocessing.connection
import os
import pickle
import socket
import sys
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta

import checkout  # noqa: F401  (the processes need its finder too)
import pytest
import strict
import torch
import torch.distributed as dist

# By size. Ranks in the smaller groups differ from those in the default one.
WORLD = 5
MEMBERS = {2: [1, 2], 3: [0, 2, 4], WORLD: list(range(WORLD))}
COLLECTIVE_TIMEOUT = timedelta(seconds=90)
REPLY_SECONDS = 240


def loopback():
    names = {name for _, name in socket.if_nameindex()}
    return next((name for name in ("lo", "lo0") if name in names), None)


def require_gloo():
    if not dist.is_available() or not dist.is_gloo_available() or loopback() is None:
        pytest.skip("needs torch.distributed with gloo, and a loopback interface")
    try:
        socket.create_server(("127.0.0.1", 0)).close()
    except OSError as error:
        pytest.skip(f"cannot listen on the loopback address: {error}")


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    torch.set_num_threads(1)
    if os.environ.get("TRITON_INTERPRET") == "1":
        strict.install()
    dist.init_process_group("gloo", store.as_uri(), COLLECTIVE_TIMEOUT, world_size=WORLD, rank=rank)
    groups = {size: dist.new_group(MEMBERS[size], COLLECTIVE_TIMEOUT) for size in (2, 3)}
    groups[WORLD] = dist.group.WORLD
    while True:
        try:
            size, function, arguments, options = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = True, function(groups[size], *arguments, **options)
        except BaseException:
            reply = False, traceback.format_exc()
        # Plain pickling copies tensors, where a pipe's own would put them in shared memory.
        pipe.send_bytes(pickle.dumps(reply))


class Ranks:
    def __init__(self, directory):
        self.directory, self.starts = directory, 0
        self.processes, self.pipes = [], []

    def _start(self):
        # Forking from a server that has imported torch saves each process several seconds.
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])
        self.starts += 1
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.directory / f"store{self.starts}", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []

    def run(self, size, function, *arguments, **options):
        """`function(group, ...)` on each rank of a group of that size. Returns the results, by rank."""
        if not self.processes:
            self._start()
        waiting, results = [self.pipes[rank] for rank in MEMBERS[size]], {}
        pipes, deadline = list(waiting), time.monotonic() + REPLY_SECONDS
        try:
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((size, function, arguments, options)))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    waiting.remove(pipe)
                    succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert succeeded, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in pipes]


@contextmanager
def started(tmp_path_factory):
    require_gloo()
    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    try:
        yield ranks
    finally:
        ranks.stop()


def own_span(group, lengths):
    start = sum(lengths[: group.rank()])
    return slice(start, start + lengths[group.rank()])


def error_of(function, *arguments, **options):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(*arguments, **options)
    return f"{caught.typename}: {caught.value}"
