"""Branches and models on two GPUs, against hand-written code.

Run `python -m profiles.several_gpus`, or on one GPU put `tests/virtual_gpus/run 2` before that.
"""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from branchpar import CapturedStep, Each, ParallelBranches, ParallelTrainer

from . import real_workloads as real
from .by_hand import copy_of, made_on
from .harness import Bar, Contender, begin, measure, print_sections, synchronize, table
from .networks import mlp

DEVICES = HOME, AWAY = torch.device("cuda:0"), torch.device("cuda:1")


@dataclass
class Network:
    """``inputs`` has the trunk's, or without a trunk one for each branch."""

    trunk: nn.Module | None
    branches: list[nn.Module]
    width: int
    inputs: list[torch.Tensor]
    autocast: bool = False


def two_stacks():
    branches = [mlp(*[1024] * 11) for _ in range(2)]
    return Network(nn.Linear(1000, 1024), branches, 2048, [torch.randn(1000, 1000)])


def heavy():
    branches = [mlp(*[2048] * 17) for _ in range(2)]
    return Network(nn.Linear(2048, 2048), branches, 4096, [torch.randn(2048, 2048)])


def towers():
    work = real.towers()
    return Network(nn.Linear(256, 256), work.branches, work.width, work.inputs)


def vit_and_bert():
    from transformers import BertConfig, BertModel, ViTConfig, ViTModel

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    models = ViTModel(ViTConfig(**no_dropout)), BertModel(BertConfig(**no_dropout))
    branches = [real.Through(model, lambda model, x: model(x).pooler_output) for model in models]
    inputs = [torch.randn(32, 3, 224, 224), torch.randint(1, 30_000, (32, 192))]
    return Network(None, branches, 1536, inputs, autocast=True)


# The ways to call the branches. Each takes them placed, and an input for each.


def device_of(branch):
    return next(branch.parameters()).device


def plain_to(branches):
    devices = list(map(device_of, branches))

    def call(inputs):
        rows = zip(branches, inputs, devices, strict=True)
        return torch.cat([branch(x.to(device)).to(HOME) for branch, x, device in rows], 1)

    return call


def copies_first(branches):
    devices = list(map(device_of, branches))

    def call(inputs):
        copies = [x.to(device) for x, device in zip(inputs, devices, strict=True)]
        outputs = [branch(x) for branch, x in zip(branches, copies, strict=True)]
        return torch.cat([output.to(HOME) for output in outputs], 1)

    return call


def ours(branches, **options):
    model = ParallelBranches(branches, merge="cat", **options)
    return lambda inputs: model(inputs[0] if inputs[0] is inputs[-1] else Each(inputs))


def step_of(network, way, devices=DEVICES, wrap=None, **options):
    branches = [b.to(devices[i % len(devices)]) for i, b in enumerate(copy_of(network.branches))]
    trunk, call = copy.deepcopy(network.trunk), way(branches)
    head = made_on(HOME, partial(nn.Linear, network.width, 1))
    weights = nn.ModuleList([*branches, head, *filter(None, [trunk])]).parameters()
    optimizer = torch.optim.Adam(weights, 1e-5, fused=True, **options)

    def step(*inputs):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, network.autocast, cache_enabled=False):
            output = head(call([trunk(*inputs)] * len(branches) if trunk else inputs))
        loss = (output.float() - 1).pow(2).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return partial(wrap(step, optimizer) if wrap else step, *network.inputs)


def one_graph(network):
    """Two eager calls, and then one CUDA graph over both devices, with no checks or copies."""
    step, graph = step_of(network, copies_first, capturable=True), torch.cuda.CUDAGraph()
    first, second = map(torch.cuda.Stream, DEVICES)
    losses = []
    with torch.cuda.device(AWAY):
        pool = torch.cuda.MemPool()  # A graph's own pool covers only the device that it begins on.

    def record():
        with torch.cuda.use_mem_pool(pool, AWAY):
            graph.capture_begin(capture_error_mode="thread_local")
            second.wait_stream(first)
            loss = step()
            first.wait_stream(second)
            graph.capture_end()
        return loss

    def call():
        if len(losses) < 3:
            synchronize()
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, torch.cuda.stream(second), torch.cuda.stream(first):
                losses.append(step() if len(losses) < 2 else record())
            synchronize()
        if len(losses) == 3:
            graph.replay()
        return losses[-1]

    return call


def branches(name):
    network = made_on(HOME, NETWORKS[name])
    ways = {
        "one device": partial(step_of, network, plain_to, [HOME]),
        "plain .to()": partial(step_of, network, plain_to),
        "copies first": partial(step_of, network, copies_first),
        "ParallelBranches": partial(step_of, network, ours),
        "static=True": partial(step_of, network, partial(ours, static=True)),
        "one graph by hand": partial(one_graph, network),
        "CapturedStep": partial(step_of, network, ours, wrap=CapturedStep),
    }
    # Adam magnifies rounding, above all in bfloat16.
    options = {"warm_up": 8, "start_once": True, "rtol": 0.1 if network.autocast else 1e-3}
    contenders = [Contender(*way) for way in ways.items()]
    results = measure(
        contenders, HOME, rounds=15 if network.autocast else 31, round_seconds=0.04, **options
    )

    def bar(contender, baseline, limit):
        ratio = results[baseline].median / results[contender].median
        return Bar(f"{name}: {contender}, speed against {baseline}", ratio, limit)

    is_small = name == "towers"
    return results, [
        bar("ParallelBranches", "copies first", 0.95 if is_small else 0.97),
        bar("static=True", "copies first", 1.0),
        bar("CapturedStep", "one graph by hand", 1.3 if is_small else 0.97),
    ]


def lenets(name):
    def step(devices, share=slice(None)):
        work = made_on(HOME, real.lenets)
        loss = lambda model, x, y: work.loss(model(x), y)  # noqa: E731
        options = {"devices": devices, "static": True}
        trainer = ParallelTrainer(work.models[share], torch.optim.Adam, loss, **options)
        return partial(trainer.step, work.x.to(devices[0]), work.targets[0].to(devices[0]))

    def apart():
        """Nothing orders these two, so they show what the devices can do together at best."""
        first, second = step([HOME], slice(32)), step([AWAY], slice(32, None))
        return lambda: (second(), first())[1]

    contenders = [
        Contender("one device", partial(step, [HOME])),
        Contender("two devices", partial(step, list(DEVICES))),
        Contender("a trainer and data on each", apart, checked=False),
        Contender("32 models on one device", partial(step, [HOME], slice(32)), checked=False),
    ]
    results = measure(contenders, HOME, warm_up=8, rounds=7, rtol=2e-2, start_once=True)
    gain = results["one device"].median / results["two devices"].median
    return results, [Bar("64 LeNets in a static trainer, two devices against one", gain, 1.7)]


class Deep(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.weight, self.depth = nn.Parameter(torch.randn(width, width) / width**0.5), depth

    def forward(self, x):
        for _ in range(self.depth):
            x = torch.tanh(x @ self.weight)
        return x


def deep(name):
    x = torch.randn(1024, 1024, device=HOME)

    @torch.no_grad()
    def forward(call):
        return call([x, x]).abs().mean()

    def build(way, devices):
        torch.manual_seed(0)
        return partial(forward, way([Deep(1024, 1500).to(device) for device in devices]))

    ways = {
        "one device": partial(build, plain_to, [HOME, HOME]),
        "copies first": partial(build, copies_first, DEVICES),
        "ParallelBranches": partial(build, ours, DEVICES),
    }
    contenders = [Contender(*way) for way in ways.items()]
    results = measure(contenders, HOME, warm_up=5, rounds=3, start_once=True)
    gain = results["one device"].median / results["ParallelBranches"].median
    return results, [Bar("deep branches, speed against one device", gain, 1.8)]


NETWORKS = {
    "two-stacks": two_stacks,
    "heavy": heavy,
    "towers": towers,
    "vit-and-bert": vit_and_bert,
}
WORKLOADS = dict.fromkeys(NETWORKS, branches) | {"lenets": lenets, "deep": deep}


def main():
    _, chosen, _ = begin("several_gpus", "Branches and models", [*WORKLOADS], [], "nothing", gpus=2)
    # Torch 2.11 warns of any gradient that reaches a leaf from another device.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

    def run(name):
        results, bars = WORKLOADS[name](name)
        return table(results), bars

    print_sections(chosen, run)


if __name__ == "__main__":
    main()
