"""Real branches and ensembles against an expert's code. Run `python -m profiles.by_hand`."""

import copy
from functools import partial

import torch
from torch import nn

from branchpar import CapturedStep, Each, ParallelBranches, ParallelTrainer

from . import ensembles
from . import real_workloads as real
from .harness import Bar, Contender, begin, graphed, measure, print_bars, table
from .networks import Loop, mlp
from .real_models import minimise

STREAMS, FUSED = "streams by hand", "fused by hand"
BRANCHES = {
    "image-and-text": real.image_and_text,
    "critics": real.critics,
    "experts": real.experts,
    "heads": real.heads,
    "resnets": real.resnets,
    "sensors": real.sensors,
    "towers": real.towers,
}
LIKE = ("critics", "experts", "heads")
BOUND_BY_GUARDS = ("critics", "heads")
SINGLE = {"bert": real.one_bert, "googlenet": real.one_googlenet}
ENSEMBLES = {
    "lenets": (real.lenets, ensembles.mapped),
    "convnets": (real.convnets, ensembles.mapped),
    "transformers": (real.transformers, real.mapped_attention),
    "lstms": (real.lstms, real.lstms_with_bmm),
    "gpts": (real.gpts, real.mapped_attention),
}
# Convolutions use TF32 by default, and Adam magnifies its rounding.
TIMING = {"warm_up": 8, "rounds": 7, "rtol": 2e-2}


def made_on(device, make):
    torch.manual_seed(0)
    with device:
        return make()


def copy_of(modules):
    copies = copy.deepcopy(nn.ModuleList(modules))
    for layer in copies.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    return list(copies)


def ours(branches):
    model = ParallelBranches(branches, merge="cat")
    return lambda *inputs: model(Each(inputs) if inputs[1:] else inputs[0]), list(
        model.parameters()
    )


def compiled(branches):
    call, weights = real.in_a_loop(branches)
    return torch.compile(call, mode="reduce-overhead"), weights


def step_of(work, way, wrap=None, **options):
    call, weights = way(copy_of(work.branches))
    head = made_on(work.inputs[0].device, partial(nn.Linear, work.width, 1))
    optimizer = torch.optim.Adam([*weights, *head.parameters()], 1e-5, fused=True, **options)

    def step(*inputs):
        return minimise(optimizer, (head(call(*inputs)) - 1).pow(2).mean())

    return partial(wrap(step, optimizer) if wrap else step, *work.inputs)


def by_hand(work, way):
    return graphed(step_of(work, way, capturable=True))


def against_the_best(name, results, contender, limit):
    best = min((results[way] for way in (STREAMS, FUSED) if way in results), key=lambda r: r.median)
    time, memory = (
        results[contender].median / best.median,
        results[contender].allocated / best.allocated,
    )
    return [
        Bar(f"{name}: time against the best by hand", time, limit, True),
        Bar(f"{name}: peak memory against it", memory, 2, True),
    ]


def branches(name, device, with_peers):
    work = made_on(device, BRANCHES[name])
    ways = {
        "plain loop": partial(step_of, work, real.in_a_loop),
        # It goes before any other graph is built, since it frees their cuBLAS workspaces.
        "torch.compile": with_peers and name != "heads" and partial(step_of, work, compiled),
        STREAMS: partial(by_hand, work, real.on_streams),
        FUSED: name in LIKE and partial(by_hand, work, real.with_vmap),
        "CapturedStep": partial(step_of, work, ours, CapturedStep),
    }
    results = measure([Contender(*way) for way in ways.items() if way[1]], device, **TIMING)
    time, memory = against_the_best(name, results, "CapturedStep", 1.15)
    return results, [memory] if name in BOUND_BY_GUARDS else [time, memory]


def single(name, device, with_peers):
    work = made_on(device, SINGLE[name])
    ways = {
        "plain graph": partial(by_hand, work, real.in_a_loop),
        "CapturedStep": partial(step_of, work, real.in_a_loop, CapturedStep),
    }
    results = measure([Contender(*way) for way in ways.items()], device, **TIMING)
    plain, captured = results.values()
    return results, [
        Bar(f"{name}: speed against a plain graph", plain.median / captured.median, 1.25),
        Bar(f"{name}: peak memory against it", captured.allocated / plain.allocated, 2, True),
    ]


def trainer(work):
    def loss(model, x, y):
        return work.loss(model(x), y)

    own = ParallelTrainer(work.models, torch.optim.Adam, loss, static=True)
    return partial(own.step, work.x, work.targets[0])


def ensemble(name, device, with_peers):
    make, fused = ENSEMBLES[name]
    ways = {
        "plain loop": ensembles.loop,
        STREAMS: partial(ensembles.graphed, ensembles.on_streams),
        FUSED: partial(ensembles.graphed, fused),
        "ParallelTrainer": trainer,
    }
    contenders = [
        Contender(n, lambda way=way: way(made_on(device, make))) for n, way in ways.items()
    ]
    results = measure(contenders, device, start_once=True, **TIMING | {"rounds": 5})
    return results, against_the_best(name, results, "ParallelTrainer", 1.2)


def heads_on_the_cpu(name, device, with_peers):
    def build(block):
        torch.manual_seed(0)
        model, x = block([mlp(32, 32, 1) for _ in range(64)]), torch.randn(32, 32)
        optimizer = torch.optim.SGD(model.parameters())

        def step():
            optimizer.zero_grad()
            (loss := model(x).pow(2).mean()).backward()
            return loss.detach()

        return step

    ways = {"plain loop": Loop, "static=True": partial(ParallelBranches, merge="cat", static=True)}
    results = measure([Contender(n, partial(build, way)) for n, way in ways.items()], device)
    gain = results["plain loop"].median / results["static=True"].median
    return results, [Bar("64 heads on the CPU, speed against the loop", gain, 2)]


def main():
    on_gpu = dict.fromkeys(BRANCHES, branches) | dict.fromkeys(SINGLE, single)
    on_gpu |= dict.fromkeys(ENSEMBLES, ensemble)
    title = "Real branches and ensembles"
    device, chosen, with_peers = begin("by_hand", title, [*on_gpu], ["heads-cpu"], "torch.compile")
    # The contenders by hand use leaves on several streams, which is safe here.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    bars = []
    for name in chosen:
        results, found = on_gpu.get(name, heads_on_the_cpu)(name, device, with_peers)
        bars += found
        print(f"\n## {name}\n\n{table(results)}", flush=True)
    print_bars(bars)


if __name__ == "__main__":
    main()
