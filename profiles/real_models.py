"""Benchmarks of code that was not written for replay. Run `python -m profiles.real_models`."""

import copy
import gc
import io
import random
from functools import partial

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import cross_entropy, mse_loss

from branchpar import Args, CapturedStep, Each, ParallelBranches

from .harness import Bar, Contender, begin, graphed, markdown, measure, print_sections, table
from .networks import mlp
from .no_gain import NO_GAIN

ENCODER = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
ENCODER |= {"num_attention_heads": 4, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
BATCH = 16
LENGTHS = range(8, 129, 8)


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(**ENCODER))


def padded(length, device):
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (BATCH, 1))).long()
    ids = torch.randint(1, 30_000, (BATCH, length)) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def minimise(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def speed(results, name, baseline):
    return results[baseline].median / results[name].median


def image_and_text(device):
    from transformers import ViTConfig, ViTModel

    torch.manual_seed(0)
    originals = [ViTModel(ViTConfig(image_size=128, **ENCODER)), bert(), nn.Linear(512, 1)]
    data = torch.randn(BATCH, 3, 128, 128).to(device), padded(64, device)

    def build(towers, wrap=lambda step, _: step):
        *encoders, head = modules = copy.deepcopy(nn.ModuleList(originals)).to(device)
        optimizer, both = torch.optim.Adam(modules.parameters(), 1e-5, fused=True), towers(encoders)

        def step(pixels, tokens):
            features = torch.cat([output.pooler_output for output in both(pixels, tokens)], 1)
            return minimise(optimizer, (head(features) - 1).pow(2).mean())

        return partial(wrap(step, optimizer), *data)

    def loop(encoders):
        return lambda pixels, tokens: (encoders[0](pixels), encoders[1](**tokens))

    def ours(encoders, static=False):
        branches = ParallelBranches(encoders, static=static)
        return lambda pixels, tokens: branches(Each([pixels, Args(**tokens)]))

    def forked(encoders):
        side = torch.cuda.Stream()

        def both(pixels, tokens):
            side.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                image = encoders[0](pixels)
            text = encoders[1](**tokens)
            main.wait_stream(side)
            return image, text

        return both

    def capturable(step, optimizer):
        optimizer.param_groups[0]["capturable"] = True
        return step

    ways = {
        "plain loop": partial(build, loop),
        "static=True": partial(build, partial(ours, static=True)),
        "by hand": lambda: graphed(build(forked, capturable)),
        "CapturedStep": partial(build, ours, CapturedStep),
    }
    results = measure([Contender(*way) for way in ways.items()], device, rounds=9, rtol=5e-3)
    by_hand, gain = (
        speed(results, "by hand", "CapturedStep"),
        speed(results, "static=True", "plain loop"),
    )
    return table(results), [
        Bar("Image and text: CapturedStep, time against by hand", by_hand, 1.25, True),
        Bar("Image and text: static=True, speed against the loop", gain, 1.8),
    ]


def sac(device):
    """Return an update of soft actor-critic with a learnt temperature, and its optimizers."""
    with device:
        actor, critics = mlp(17, 256, 256, 12), nn.ModuleList(mlp(23, 256, 256, 1) for _ in "ab")
        log_alpha = torch.zeros((), requires_grad=True)
        batch = [torch.randn(256, size) for size in (17, 6, 1, 17)]
    targets = copy.deepcopy(critics).requires_grad_(False)
    groups = critics.parameters(), actor.parameters(), [log_alpha]
    optimizers = [torch.optim.Adam(group, 3e-4) for group in groups]

    def act(state):
        mean, log_std = actor(state).chunk(2, 1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp())
        action = (raw := policy.rsample()).tanh()
        return action, (policy.log_prob(raw) - (1 - action**2 + 1e-6).log()).sum(1, keepdim=True)

    def values(networks, state, action):
        return [network(torch.cat([state, action], 1)) for network in networks]

    def update(state, action, reward, following):
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            later, log_prob = act(following)
            goal = torch.min(*values(targets, following, later)) - alpha * log_prob
        errors = [mse_loss(value, reward + 0.99 * goal) for value in values(critics, state, action)]
        loss = minimise(optimizers[0], sum(errors))
        action, log_prob = act(state)
        gain = torch.min(*values(critics, state, action)) - alpha * log_prob
        minimise(optimizers[1], -gain.mean())
        minimise(optimizers[2], -(log_alpha * (log_prob.detach() - 6)).mean())
        with torch.no_grad():
            for target, weight in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(weight, 0.005)
        return loss

    return update, optimizers, batch


def gcn(device):
    """Return a step of node classification on a random graph of Cora's size."""
    from torch_geometric.nn import GCN

    with device:
        model, x, labels = GCN(1433, 64, 2, 7), torch.rand(2708, 1433), torch.randint(7, (2708,))
        edges, known = torch.randint(2708, (2, 10_556)), torch.rand(2708) < 0.1
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def step():
        return minimise(optimizer, cross_entropy(model(x, edges)[known], labels[known]))

    return step, [optimizer], []


def captured_against_loop(make, title, device):
    def build(wrap):
        torch.manual_seed(0)
        step, optimizers, batch = make(device)
        return partial(wrap(step, optimizers), *batch)

    ways = {"plain loop": lambda step, _: step, "CapturedStep": CapturedStep}
    contenders = [Contender(name, partial(build, wrap)) for name, wrap in ways.items()]
    results = measure(contenders, device, rounds=9, rtol=5e-3)
    gain = speed(results, "CapturedStep", "plain loop")
    return table(results), [Bar(f"{title}: CapturedStep, speed against the loop", gain, 5)]


def lengths(device):
    """Reserved memory counts, since recordings hold memory that no tensor owns."""
    torch.manual_seed(0)
    original, batches = bert(), {length: padded(length, device) for length in LENGTHS}

    def run(way, order):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, model = torch.cuda.memory_reserved(), copy.deepcopy(original).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
        forward, log = model.forward, io.StringIO()  # A counter would prevent replay.
        model.forward = lambda **tokens: log.write(".") and forward(**tokens)
        branches = ParallelBranches([model], static=way == "static=True")

        def step(tokens):
            return minimise(optimizer, (branches(**tokens)[0].pooler_output - 1).pow(2).mean())

        wrapped = {"CapturedStep": CapturedStep(step, optimizer)}.get(way, step)
        losses = torch.stack([wrapped(batches[length]) for length in order]).cpu()
        replayed = 0
        for length in set(order):
            calls = log.tell()
            wrapped(batches[length])
            replayed += log.tell() == calls
        return losses, replayed, torch.cuda.max_memory_reserved() - before

    order = random.Random(0).choices(LENGTHS, k=400)
    rows, bars, expected = [], [], run("plain loop", order)[0]
    for way in ("CapturedStep", "static=True"):
        (losses, replayed, peak), alone = run(way, order), run(way, [max(LENGTHS)] * 20)[2]
        torch.testing.assert_close(losses, expected, rtol=1e-2, atol=0)
        rows.append([way, f"{replayed}", f"{peak / 2**20:.0f}", f"{alone / 2**20:.0f}"])
        bars += [
            Bar(f"16 lengths: {way}, lengths that replay", replayed, len(LENGTHS), unit=""),
            Bar(f"16 lengths: {way}, memory against the longest alone", peak / alone, 1.5, True),
        ]
    return markdown(["", "lengths that replay", "reserved MiB", "the longest alone"], rows), bars


WORKLOADS = {
    "image-and-text": image_and_text,
    "sac": partial(captured_against_loop, sac, "SAC"),
    "gcn": partial(captured_against_loop, gcn, "GCN"),
    "lengths": lengths,
    **NO_GAIN,
}


def main():
    device, chosen, _ = begin("real_models", "Real models", [*WORKLOADS], [*NO_GAIN], "nothing")
    print_sections(chosen, lambda name: WORKLOADS[name](device))


if __name__ == "__main__":
    main()
