"""Pipelines over two and four GPUs, against the loop on one of them and against code by hand.

Run `python -m profiles.pipelines`. On one GPU, put `tests/virtual_gpus/run 2` or `4` before that.
"""

from functools import partial

import torch
from torch import nn

from branchpar import BranchGraph, CapturedStep, Node, ParallelBranches

from .by_hand import copy_of, made_on
from .harness import Bar, Contender, begin, measure, print_sections, table

HOME, AWAY = torch.device("cuda:0"), torch.device("cuda:1")
WIDTH, BATCH, CHUNKS = 2048, 8192, 8
OURS = f"chunks={CHUNKS}"


def stacks(*depths):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())

    return made_on(HOME, lambda: [nn.Sequential(*(block() for _ in range(n))) for n in depths])


def step_of(parts, way, x, wrap=None):
    """A step of forward, mean-square loss, backward and fused Adam. ``way`` gives the forward."""
    forward = way(*(parts := copy_of(parts)))
    optimizer = torch.optim.Adam(nn.ModuleList(parts).parameters(), 1e-5, fused=True)

    def step(x):
        optimizer.zero_grad()
        loss = sum((output - 1).pow(2).mean() for output in forward(x))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return partial(wrap(step, optimizer) if wrap else step, x)


def compare(name, parts, ways, limit):
    x = torch.randn(BATCH, WIDTH, device=HOME)
    contenders = [Contender(way, partial(step_of, parts, ways[way], x)) for way in ways]
    contenders.append(
        Contender("CapturedStep", partial(step_of, parts, ways[OURS], x, CapturedStep))
    )
    results = measure(contenders, HOME, warm_up=6, rounds=3, rtol=1e-3, start_once=True)
    gain = results["one device"].median / results[OURS].median
    return table(results), [Bar(f"{name}: {OURS}, speed against one device", gain, limit)]


def with_a_trunk(name):
    def loop(trunk, near, far):
        return lambda x: (near(hidden := trunk(x)), far(hidden))

    def by_hand(trunk, near, far):
        """A loop over the chunks, in which each copy arrives on a stream of its own."""
        far.to(AWAY)
        lanes, arrival = [torch.cuda.Stream(d) for d in (HOME, AWAY)], torch.cuda.Stream(AWAY)

        def forward(x):
            callers, outputs = [torch.cuda.current_stream(d) for d in (HOME, AWAY)], []
            for lane, caller in zip(lanes, callers, strict=True):
                lane.wait_stream(caller)
            with torch.cuda.stream(lanes[1]), torch.cuda.stream(lanes[0]):
                for chunk in x.tensor_split(CHUNKS):
                    hidden = trunk(chunk)
                    with torch.cuda.stream(arrival):
                        sent = hidden.to(AWAY)
                    lanes[1].wait_stream(arrival)
                    sent.record_stream(lanes[1])
                    outputs.append((near(hidden), far(sent)))
            for lane, caller in zip(lanes, callers, strict=True):
                caller.wait_stream(lane)
            return [torch.cat(column).to(HOME) for column in zip(*outputs, strict=True)]

        return forward

    def graph(trunk, near, far, **options):
        nodes = {"trunk": Node(trunk, "x"), "near": Node(near, "trunk"), "far": Node(far, "trunk")}
        devices = [HOME, HOME, AWAY]
        return BranchGraph(nodes, inputs=["x"], outputs=["near", "far"], devices=devices, **options)

    ways = {
        "one device": loop,
        "no chunks": graph,
        "by hand": by_hand,
        OURS: partial(graph, chunks=CHUNKS),
        "static=True": partial(graph, chunks=CHUNKS, static=True),
    }
    return compare(name, stacks(4, 4, 8), ways, 1.65)


def unequal(name):
    def branches(*parts, **options):
        return ParallelBranches(parts, "auto", **options)

    ways = {
        "one device": lambda *parts: lambda x: [part(x) for part in parts],
        "no chunks": branches,
        OURS: partial(branches, chunks=CHUNKS),
    }
    return compare(name, stacks(24, 8), ways, 2.7)


WORKLOADS = {2: ("trunk", with_a_trunk), 4: ("unequal", unequal)}


def main():
    count = 4 if torch.cuda.device_count() >= 4 else 2
    known = dict(WORKLOADS[n] for n in WORKLOADS if n <= count)
    _, chosen, _ = begin("pipelines", "Pipelines", [*known], [], "nothing", gpus=count)
    # Torch 2.11 warns of any gradient that reaches a leaf from another device.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    print_sections(chosen, lambda name: known[name](name))


if __name__ == "__main__":
    main()
