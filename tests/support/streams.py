"""Holding back a stream, and capturing a graph."""

import torch


def stall_current_stream():
    torch.cuda._sleep(50_000_000)


def capture(call):
    call()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
