"""Times one peer whenever the benchmark asks, in DGL's environment."""

import pickle
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
import torch._dynamo  # the first optimiser would import it, which would count as the peer's memory
from threadpoolctl import threadpool_limits

from benchmarks.harness import timed, with_peak_memory


def serve(connection: Connection) -> None:
    while True:
        request, *payload = connection.recv()
        answer: object = None
        if request == "load":
            side, threads = pickle.loads(payload.pop())
            torch.set_num_threads(threads)
            threadpool_limits(threads)
        else:
            answer = timed(side).seconds if request == "time" else with_peak_memory(side, "cpu")
        # Connection.send would hand tensors over as shared memory, which only related processes can open.
        connection.send_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    with suppress(EOFError, KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))
