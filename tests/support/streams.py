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


def repeat_side_by_side(functions, times):
    torch.cuda.synchronize()
    for function in functions:
        with torch.cuda.stream(torch.cuda.Stream()):
            stall_current_stream()  # so that every queue is full when it starts
            for _ in range(times):
                function()
    torch.cuda.synchronize()
