"""Processes that stay up, and run functions as the ranks of a process group. They talk over loopback alone."""

import multiprocessing.connection
import os
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support.machine import HAS_GPU

_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE, "NCCL_NET": "Socket"}
WORLD = 4
# In a group, ranks are numbered from 0 again, so these also show that no peer is named by its rank in the world.
GROUPS = {"4 ranks": (range(WORLD), "gloo"), "2 ranks": ((1, 3), "gloo"), "1 rank": ((2,), "gloo")}
NCCL = {"1 rank of nccl": ((0,), "nccl")}
_SLOW_IMPORTS = ["octile.distributed", "torch.distributed.tensor", "pytest"]  # made once, for all the ranks
PATIENCE = 240 if HAS_GPU else 60  # seconds; a rank may be compiling


def _serve(rank, folder, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, WORLD, rank)
    wanted = GROUPS | NCCL if HAS_GPU else GROUPS
    groups = {name: dist.new_group(list(ranks), timeout, backend) for name, (ranks, backend) in wanted.items()}
    groups["4 ranks"] = None
    for function, arguments in iter(pipe.recv, None):
        torch.manual_seed(0)
        try:
            function(**arguments | {"group": groups[arguments["group"]]})
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())


class Ranks:
    def __init__(self, new_folder):
        self._new_folder, self._processes, self._pipes = new_folder, [], []

    def run(self, function, arguments):
        """Call a function in each member of the group that `arguments["group"]` names, and pass it that group."""
        if not self._processes:
            self._start()
        pipes = {self._pipes[rank]: rank for rank in (GROUPS | NCCL)[arguments["group"]][0]}
        for pipe in pipes:
            pipe.send((function, arguments))
        try:
            while pipes:
                ready = multiprocessing.connection.wait(pipes, PATIENCE)
                assert ready, f"processes {list(pipes.values())} hang"
                for pipe in ready:
                    if failure := pipe.recv():
                        pytest.fail(f"process {pipes[pipe]} failed:\n{failure}", pytrace=False)
                    del pipes[pipe]
        finally:
            if pipes:  # the others may be waiting for the one that failed
                self.stop()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context, folder = multiprocessing.get_context("forkserver"), self._new_folder()
        context.set_forkserver_preload(_SLOW_IMPORTS)
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(rank, folder, theirs), daemon=True))
            self._processes[-1].start()
            theirs.close()


def place(group):
    return dist.get_rank(group), dist.get_world_size(group)


def on_groups(*names):
    """In place of the `group` fixture's usual choice."""
    marks = {name: [pytest.mark.gpu] * (name in NCCL) for name in names}
    return pytest.mark.parametrize("group", [pytest.param(name, marks=marks[name]) for name in names])


def assert_same_on_every_rank(tensor, group):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, tensor.tolist(), group)
    assert all(value == values[0] for value in values)
