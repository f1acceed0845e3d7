"""Real processes in one gloo group on the loopback address, which run what is sent to them."""

import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta

import torch
from torch import distributed

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TIMEOUT = timedelta(seconds=30)


def _serve(rank, count, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    warnings.simplefilter("error", FutureWarning)
    distributed.init_process_group("gloo", store, TIMEOUT, count, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            function(rank, count, *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"Rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Starts when first used, and again after a failure, which may leave a collective half done."""

    def __init__(self, count, folders):
        self.count, self.folders, self.members = count, folders, []

    def _start(self):
        # The server imports PyTorch once for all the ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["normkit.torch", "torch._dynamo"])
        store = (self.folders.mktemp("ranks") / "store").as_uri()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.count, store, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.members.append((process, ours))

    def run(self, function, *arguments, dying=None):
        """Calls `function(rank, count, *arguments)` on every rank. Only `dying` need not return."""
        if not self.members:
            self._start()
        for _, pipe in self.members:
            pipe.send((function, arguments))
        waiting = [pipe for rank, (_, pipe) in enumerate(self.members) if rank != dying]
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, 4 * TIMEOUT.seconds)
                assert ready, "a rank never returned"
                waiting.remove(ready[0])
                failure = ready[0].recv()
                assert failure is None, failure
        finally:
            if waiting or dying is not None or sys.exc_info()[0]:
                self.stop()

    def stop(self):
        for process, _ in self.members:
            process.kill()
            process.join()
        self.members = []
