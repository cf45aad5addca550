"""Benchmarks of parallelize and BranchGraph. Run `python -m profiles.graphs`."""

import time
from functools import partial

import torch
import torchvision
from torch import fx, nn

from branchpar import BranchGraph, CapturedStep, Node, parallelize

from .harness import Bar, Contender, begin, graphed, markdown, measure, print_bars, table
from .networks import FIVE, Joined, five_in_a_graph


class OnStreams(fx.Interpreter):
    """By hand: a stream for each chain of the ``torch.fx`` graph. It is only for a capture."""

    def __init__(self, traced):
        super().__init__(traced, garbage_collect_values=False)  # So no memory is reused early.
        self.pool = [torch.cuda.Stream() for _ in range(8)]

    def __call__(self, x):
        self.streams, self.events, self.taken, self.turn = {}, {}, set(), 0
        self.origin = torch.cuda.current_stream()
        return self.run(x)

    def run_node(self, node):
        sources = node.all_input_nodes
        free = [source for source in sources if source not in self.taken]
        if not sources or node.op == "output":
            stream = self.origin
        elif free:
            self.taken.add(free[0])
            stream = self.streams[free[0]]
        else:
            self.turn += 1
            stream = self.pool[self.turn % len(self.pool)]
        for source in sources:
            if self.streams[source] != stream:
                stream.wait_event(self.events[source])
        with torch.cuda.stream(stream):
            value = super().run_node(node)
        self.streams[node], self.events[node] = stream, stream.record_event()
        return value


def training(model, forward, x, wrap=None):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, fused=True)

    def step(x):
        optimizer.zero_grad()
        (loss := forward(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return partial(wrap(step, optimizer) if wrap else step, x)


def compare(ways, device):
    contenders = [Contender(name, way) for name, way in ways.items()]
    options = {"warm_up": 6, "rounds": 5, "round_seconds": 0.15, "start_once": True}
    # Convolutions use TF32 by default, and batch norm magnifies its rounding.
    results = measure(contenders, device, rtol=2e-2, **options)
    print(table(results))
    return lambda name, other: results[name].median / results[other].median


def vision(name, size, is_training, limit, device):
    def made():
        torch.manual_seed(0)
        with device:
            model = torchvision.models.get_model(name, aux_logits=False, init_weights=False)
            model.dropout.p = 0.0  # So that the contenders' results can be compared.
            return model.train(is_training), torch.randn(8 if is_training else 1, 3, size, size)

    def plain(forward=lambda model: model):
        model, x = made()
        run = forward(model)
        return training(model, run, x) if is_training else torch.no_grad()(lambda: run(x)[:, :1])

    def ours():
        model, x = made()
        if is_training:
            return training(model, parallelize(model), x, CapturedStep)
        fast = parallelize(model, static=True)
        return torch.no_grad()(lambda: fast(x)[:, :1])

    ways = {
        "eager": plain,
        "graph, no streams": lambda: graphed(plain()),
        "by hand": lambda: graphed(plain(lambda model: OnStreams(fx.symbolic_trace(model)))),
        "parallelize": ours,
    }
    what = f"{name}, {'training' if is_training else 'inference'}, speed against a graph"
    return Bar(what, compare(ways, device)("graph, no streams", "parallelize"), limit)


def five_models(device):
    def made(kind, wrap=None):
        torch.manual_seed(0)
        with device:
            models, x = nn.ModuleDict({name: Joined() for name in FIVE}), torch.randn(256, 256)
        return training(models, kind(models), x, wrap)

    def in_order(m, side=None):
        def beside(first, second, *inputs):
            if side is None:
                return first(*inputs), second(*inputs)
            side.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                other = second(*inputs)
            output = first(*inputs)
            main.wait_stream(side)
            return output, other

        return lambda x: m["f"](*beside(m["c"], m["d"], *beside(m["a"], m["b"], x)))

    ways = {
        "plain loop": partial(made, in_order),
        "BranchGraph": partial(made, five_in_a_graph),
        "static=True": partial(made, partial(five_in_a_graph, static=True)),
        "graph, no streams": lambda: graphed(made(in_order)),
        "by hand": lambda: graphed(made(partial(in_order, side=torch.cuda.Stream()))),
        "CapturedStep": partial(made, five_in_a_graph, CapturedStep),
    }
    ratio = compare(ways, device)("CapturedStep", "by hand")
    return Bar("Five models under CapturedStep, time against by hand", ratio, 1.2, True)


def many_nodes(device):
    """Layers of ten nodes, each of which takes two of the layer before."""

    def seconds(count):
        start, nodes = time.perf_counter(), {}
        for index in range(count):
            above = [f"n{index - 10}", f"n{index // 10 * 10 - 10 + (index + 1) % 10}"]
            nodes[f"n{index}"] = Node(torch.add, *(above if index >= 10 else "xx"))
        graph = BranchGraph(nodes, inputs=["x"], outputs=list(nodes)[-10:], devices=device)
        built, x = time.perf_counter(), torch.zeros(4, device=device)
        for _ in range(3):
            before = time.perf_counter()
            graph(x)[0].cpu()
        return built - start, time.perf_counter() - before

    rounds = torch.tensor([[seconds(100), seconds(1000)] for _ in range(5)])
    times = dict(zip((100, 1000), rounds.median(0).values.tolist(), strict=True))
    rows = [
        [f"{n} nodes", *(f"{seconds * 1e3:.1f}" for seconds in pair)] for n, pair in times.items()
    ]
    print(markdown(["", "ms to build", "ms a call"], rows))
    return Bar("Ten times the nodes, time", sum(times[1000]) / sum(times[100]), 12, True)


WORKLOADS = {
    "googlenet-inference": partial(vision, "googlenet", 224, False, 1.5),
    "inception-inference": partial(vision, "inception_v3", 299, False, 1.35),
    "googlenet-training": partial(vision, "googlenet", 224, True, 1.25),
    "inception-training": partial(vision, "inception_v3", 299, True, 1.12),
    "five-models": five_models,
    "many-nodes": many_nodes,
}


def main():
    device, chosen, _ = begin("graphs", "Graphs", list(WORKLOADS), ["many-nodes"], "nothing")
    bars = []
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        bars.append(WORKLOADS[name](device))
    print_bars(bars)


if __name__ == "__main__":
    main()
