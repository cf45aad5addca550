"""Benchmarks of ParallelBranches and CapturedStep. Run `python -m profiles.branches`."""

import copy
from functools import partial

import torch
from torch import nn

from branchpar import CapturedStep, ParallelBranches

from .harness import Bar, Contender, begin, measure, print_sections, table
from .networks import NETWORKS, Forked, Loop, mlp


def train(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).pow(2).mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def set_up(network, block, device):
    torch.manual_seed(0)
    model, x = network(block)
    model.to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, fused=True), x.to(device)


def eager(network, block, device, wrap=lambda model: model):
    model, optimizer, x = set_up(network, block, device)
    return partial(train, wrap(model), optimizer, x)


def on_one_thread(build):
    step = build()

    def call():
        with torch.autograd.set_multithreading_enabled(False):
            return step()

    return call


def branches_by_hand(network, device):
    """What static=True replays, without any guard, and without copying results out."""
    streams = [torch.cuda.Stream() for _ in range(8)]
    model, optimizer, x = set_up(network, partial(Forked, streams=streams), device)
    sample = x
    for layer in model:
        with torch.no_grad():
            output = layer(sample)
        if isinstance(layer, Forked):
            torch.cuda.make_graphed_callables(
                layer, (sample.clone().requires_grad_(sample is not x),)
            )
        sample = output
    return partial(train, model, optimizer, x)


def captured(network, device):
    model, optimizer, x = set_up(network, partial(ParallelBranches, merge="cat"), device)
    return partial(CapturedStep(partial(train, model, optimizer), [optimizer]), x)


def graph_by_hand(network, device, forked):
    """One CUDA graph of the whole step. It copies neither its input nor its result."""
    main, *streams = (torch.cuda.Stream() for _ in range(9))
    block = partial(Forked, streams=streams) if forked else Loop
    model, optimizer, x = set_up(network, block, device)
    graph, kept = torch.cuda.CUDAGraph(), []

    def step():
        if not kept:
            start = {name: value.cpu() for name, value in model.state_dict().items()}
            main.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(main):
                for _ in range(3):
                    train(model, optimizer, x)
            torch.cuda.synchronize()
            model.load_state_dict(start)
            optimizer.zero_grad()
            with torch.cuda.graph(graph, stream=main):
                kept.append(train(model, optimizer, x))
        graph.replay()
        return kept[0]

    return step


def one_device(name, device, *, with_peers):
    network, ours = NETWORKS[name], partial(ParallelBranches, merge="cat")
    contenders = [
        Contender("plain loop", partial(eager, network, Loop, device)),
        Contender("ParallelBranches", partial(eager, network, ours, device)),
    ]
    if device.type == "cpu":
        results = measure(contenders, device, warm_up=3, rounds=31, round_seconds=0.2)
    else:
        compiled = partial(torch.compile, mode="reduce-overhead")
        loop, static = (
            contenders[0].build,
            partial(eager, network, partial(ours, static=True), device),
        )
        peers = [
            # It goes before any other graph is built, since it frees their cuBLAS workspaces.
            Contender("torch.compile", partial(eager, network, Loop, device, compiled)),
            Contender("branches graphed by hand", partial(branches_by_hand, network, device)),
        ]
        contenders += [
            *(peers if with_peers else []),
            Contender("static=True", static, cold=True),
            Contender("plain loop, one thread", partial(on_one_thread, loop)),
            Contender("static=True, one thread", partial(on_one_thread, static)),
            Contender("graph, no streams", partial(graph_by_hand, network, device, False)),
            Contender("by hand", partial(graph_by_hand, network, device, True), cold=True),
            Contender("CapturedStep", partial(captured, network, device), cold=True),
        ]
        results = measure(contenders, device)

    def speed(contender, baseline):
        return results[baseline].median / results[contender].median

    bars = [
        Bar(
            f"{name}: defaults, speed against the loop",
            speed("ParallelBranches", "plain loop"),
            0.95,
        )
    ]
    if device.type == "cuda":
        memory = results["CapturedStep"].allocated / results["by hand"].allocated
        bars += [
            Bar(
                f"{name}: CapturedStep, time against by hand",
                speed("by hand", "CapturedStep"),
                1.2,
                True,
            ),
            Bar(f"{name}: CapturedStep, peak memory against by hand", memory, 2, True),
        ]
    return results, bars


def forward_and_backward(make, x):
    model = make()

    def step():
        model.zero_grad()
        x.grad = None
        model(x).pow(2).mean().backward()
        return x.grad.norm()

    return step


class Moved(nn.Module):
    """Branches on devices of their own, with copies one at a time, or all first and all last."""

    def __init__(self, branches, *, reordered=False):
        super().__init__()
        self.branches, self.reordered = nn.ModuleList(branches), reordered

    def forward(self, x):
        devices = [next(branch.parameters()).device for branch in self.branches]
        pairs = list(zip(self.branches, devices, strict=True))
        if not self.reordered:
            return torch.cat([branch(x.to(device)).to(x.device) for branch, device in pairs], 1)
        inputs = [(branch, x.to(device)) for branch, device in pairs]
        outputs = [branch(own) for branch, own in reversed(inputs)][::-1]
        return torch.cat([output.to(x.device) for output in outputs], 1)


def cpu_beside_gpu(device):
    torch.manual_seed(0)
    x = torch.randn(2048, 256, device=device, requires_grad=True)
    on_cpu = mlp(256, *[1024] * 5, 16)

    def contender(name, kind, branches, **options):
        make = partial(forward_and_backward, lambda: kind(copy.deepcopy(branches)), x)
        return Contender(name, make, **options)

    def alone(on_gpu):
        pairs = {"the CPU branch alone": on_cpu, "the GPU branch alone": on_gpu}
        return [contender(name, Moved, [branch], checked=False) for name, branch in pairs.items()]

    def on_gpu(width):
        with device:
            return mlp(256, *[width] * 9, 16)

    # Choose the GPU branch's width so that both take equally long.
    cpu, gpu = measure(alone(on_gpu(4096)), device, warm_up=2, rounds=5).values()
    branches = [on_cpu, on_gpu(64 * round(64 * (cpu.median / gpu.median) ** 0.5))]
    contenders = [
        contender("plain loop", Moved, branches),
        contender("by hand", partial(Moved, reordered=True), branches),
        contender("ParallelBranches", partial(ParallelBranches, merge="cat"), branches),
        *alone(branches[1]),
    ]
    results = measure(contenders, device, warm_up=3, rounds=11)
    slower = max(result.median for name, result in results.items() if name.endswith("alone"))
    ratio = results["ParallelBranches"].median / slower
    return results, [Bar("CPU beside GPU, time against the slower alone", ratio, 1.2, True)]


def main():
    extras = {"cpu-beside-gpu": cpu_beside_gpu}
    device, chosen, with_peers = begin(
        "branches", "Branches", [*NETWORKS, *extras], [*NETWORKS], "torch's own tools"
    )
    # The contenders by hand use leaves on several streams, which is safe here.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

    def run(name):
        workload = extras.get(name) or partial(one_device, name, with_peers=with_peers)
        results, bars = workload(device)
        return table(results), bars

    print_sections(chosen, run)


if __name__ == "__main__":
    main()
