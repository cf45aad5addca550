"""An epoch of a sweep: 256 MLPs, each with its own shuffle. Run `python -m profiles.sweeps`."""

import os
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import stack_module_state
from torch.utils.data import DataLoader, TensorDataset

from branchpar import Batches, Each, ParallelTrainer

from .harness import Bar, Contender, begin, markdown, measure, print_sections, table
from .networks import mlp

MODELS, SAMPLES, BATCH = 256, 1792, 64
OURS, STOPPED = "fit with Batches", "the same, three quarters stopped"


def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x[:SAMPLES] / 16, dtype=torch.float32), torch.tensor(y[:SAMPLES])


def models_on(device, count=MODELS):
    torch.manual_seed(0)
    with device:
        return [mlp(64, 64, 64, 10) for _ in range(count)]


def trainer_on(device, count=MODELS):
    models = models_on(device, count)
    return ParallelTrainer(models, torch.optim.Adam, nn.CrossEntropyLoss(), static=True)


def with_batches(device, every=1):
    trainer, batches = trainer_on(device), Batches(*digits(), batch_size=BATCH, shuffle="each")
    trainer.fit(batches, progress=False)
    trainer.stop([index for index in range(MODELS) if index % every])
    return trainer, batches


def epochs_within_a_fit(trainer, batches, count):
    """Return the seconds of each epoch, and each model's loss in it."""
    ends = []
    history = trainer.fit(
        batches, count, on_epoch=lambda _: ends.append(time.perf_counter()), progress=False
    )
    return [after - before for before, after in pairwise(ends)], history.train


def with_loaders(device):
    trainer, data = trainer_on(device), TensorDataset(*digits())
    loaders = Each([DataLoader(data, BATCH, shuffle=True) for _ in range(MODELS)])
    return lambda: trainer.fit(loaders, progress=False).train[0]


def with_indices(device):
    trainer, (x, y) = trainer_on(device), (own.to(device) for own in digits())

    def epoch():
        orders = torch.rand(MODELS, SAMPLES, device=device).argsort(1).split(BATCH, 1)
        return torch.stack([trainer.step(Each(x[rows]), Each(y[rows])) for rows in orders]).mean(0)

    return epoch


def with_jax(device):
    """A scan over the steps inside a vmap over the models, with the shuffle, in full float32."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import optax

    jax.config.update("jax_default_matmul_precision", "highest")
    adam, (x, y) = optax.adam(1e-3), (jax.numpy.asarray(own.numpy()) for own in digits())

    def loss_of(weights, rows):
        *hidden, last = zip(weights[::2], weights[1::2], strict=True)
        found = x[rows]
        for weight, bias in hidden:
            found = jax.nn.relu(found @ weight.T + bias)
        logits = found @ last[0].T + last[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    def step(carried, rows):
        loss, gradients = jax.value_and_grad(loss_of)(carried[0], rows)
        updates, state = adam.update(gradients, carried[1])
        return (optax.apply_updates(carried[0], updates), state), loss

    def one_model(carried, key):
        key, own = jax.random.split(key)
        order = jax.random.permutation(own, SAMPLES).reshape(-1, BATCH)
        carried, losses = jax.lax.scan(step, carried, order)
        return carried, key, losses.mean()

    everyone = jax.jit(jax.vmap(one_model), donate_argnums=0)
    stacked = stack_module_state(models_on(device))[0].values()
    weights = [jax.numpy.asarray(own.detach().cpu().numpy()) for own in stacked]
    state = [(weights, jax.vmap(adam.init)(weights)), jax.random.split(jax.random.key(0), MODELS)]

    def epoch():
        state[0], state[1], losses = everyone(*state)
        return losses

    return epoch


def epochs(device, with_peers):
    ways = {"step with the user's indices": with_indices} | (
        {"JAX": with_jax} if with_peers else {}
    )
    losses = {}

    def build(name):
        epoch = ways[name](device)
        losses[name] = [sum(epoch().tolist()) / MODELS for _ in range(4)][-1]
        return epoch

    # Their orders differ, so they agree only in the mean over the models.
    contenders = [Contender(name, partial(build, name), checked=False) for name in ways]
    results = measure(contenders, device, warm_up=8, rounds=7, start_once=True)
    rows = [[name, f"{own.median * 1e3:.2f}", ""] for name, own in results.items()]
    medians = {}
    for name, every in ((OURS, 1), (STOPPED, 4)):
        trainer, batches = with_batches(device, every)
        seconds, train = epochs_within_a_fit(trainer, batches, 60 if device.type == "cuda" else 12)
        losses[name], medians[name] = train[2].nanmean().item(), statistics.median(seconds[8:])
        calls = Contender(
            name,
            lambda t=trainer, b=batches: lambda: t.fit(b, progress=False).train[0],
            checked=False,
        )
        whole = measure([calls], device, warm_up=2, rounds=5, round_seconds=0.02, start_once=True)[
            name
        ]
        rows.append([name, f"{medians[name] * 1e3:.2f}", f"{whole.median * 1e3:.2f}"])
    assert max(losses.values()) < 1.05 * min(losses.values()), losses
    bars = [
        Bar("Three quarters stopped, time against all", medians[STOPPED] / medians[OURS], 0.5, True)
    ]
    if with_peers:
        bars.insert(
            0, Bar("An epoch, time against JAX", medians[OURS] / results["JAX"].median, 1.5, True)
        )
    return markdown(["", "ms an epoch", "as a call of its own"], rows), bars


def loaders(device, with_peers):
    contender = Contender("fit with a DataLoader each", partial(with_loaders, device))
    return table(measure([contender], device, warm_up=2, rounds=2, start_once=True), "pass"), []


def checkpoints(device, with_peers):
    rows, found = [], []
    for count in (16, 64, 256):
        trainer, batches = (
            trainer_on(device, count),
            Batches(*digits(), batch_size=BATCH, rows=range(4 * BATCH)),
        )
        plain = min(epochs_within_a_fit(trainer, batches, 4)[0])
        with tempfile.TemporaryDirectory() as folder:
            path, ends = Path(folder) / "sweep.pt", []
            on_epoch = lambda _, ends=ends: ends.append(time.perf_counter())  # noqa: E731
            trainer.fit(batches, 4, checkpoint=path, on_epoch=on_epoch, progress=False)
            seconds = min(after - before for before, after in pairwise(ends)) - plain
            found.append((path.stat().st_size / count, seconds / count))
            rows.append([str(count), f"{path.stat().st_size / 2**20:.1f}", f"{seconds * 1e3:.0f}"])
    size, seconds = (last / first for first, last in zip(found[0], found[-1], strict=True))
    return markdown(["models", "MiB", "ms to write"], rows), [
        Bar("A checkpoint's size for each model, 256 against 16", size, 1.1, True),
        Bar("Its time for each model", seconds, 1.5, True),
    ]


def memory(device, with_peers):
    """What a first epoch adds to the GPU's memory, for 256 MiB of data."""
    x, y, rows = torch.randn(2**20, 64), torch.randint(10, (2**20,)), []
    for count in (4, 64):
        trainer = trainer_on(device, count)
        batches = Batches(
            x, y, batch_size=BATCH, rows=Each([range(k, 2**20, 2**12) for k in range(count)])
        )
        trainer.fit([(x[:BATCH], y[:BATCH])] * 6, progress=False)
        before = torch.cuda.memory_allocated()
        trainer.fit(batches, progress=False)
        rows.append((count, (torch.cuda.memory_allocated() - before) / (x.nbytes + y.nbytes)))
        del trainer, batches
    cells = [[str(count), f"{share:.2f}"] for count, share in rows]
    return markdown(["models", "copies of the data"], cells), [
        Bar("Copies of the data on the GPU, for 64 models", rows[-1][1], 1.1, True)
    ]


def unlike(device, with_peers):
    """Three epochs of 24 MLPs of which no two can be fused, with any warm-up."""
    x, y = (column[: 8 * BATCH].to(device) for column in digits())

    def models():
        torch.manual_seed(0)
        with device:
            return [mlp(64, *[w] * depth, 10) for w in range(16, 144, 16) for depth in (1, 2, 3)]

    def loop():
        pairs = [(model, torch.optim.Adam(model.parameters())) for model in models()]
        for inputs, labels in list(zip(x.split(BATCH), y.split(BATCH), strict=True)) * 3:
            for model, optimizer in pairs:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        return pairs[-1][0][0].weight.sum()

    def fit():
        trainer = ParallelTrainer(models(), torch.optim.Adam, nn.CrossEntropyLoss(), static=True)
        trainer.fit(Batches(x, y, batch_size=BATCH), 3, progress=False)
        return trainer.models[-1][0].weight.sum()

    contenders = [Contender("loop", lambda: loop), Contender("fit, static", lambda: fit)]
    results = measure(contenders, device, warm_up=2, rounds=15, start_once=True)
    speed = results["loop"].median / results["fit, static"].median
    bar = Bar("24 unlike MLPs, speed against the loop", speed, 0.9)
    return table(results, "run"), [bar] * (device.type == "cpu")


WORKLOADS = {run.__name__: run for run in (epochs, loaders, checkpoints, memory, unlike)}


def main():
    on_cpu = ["epochs", "checkpoints", "unlike"]
    device, chosen, with_peers = begin("sweeps", "Sweeps", list(WORKLOADS), on_cpu, "JAX")
    print_sections(chosen, lambda name: WORKLOADS[name](device, with_peers))


if __name__ == "__main__":
    main()
