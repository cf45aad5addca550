"""A sweep with all that a checkpoint holds. Run as a program, it is there to be killed."""

import os
import random
import signal
import sys
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from branchpar import Batches, Each, ParallelTrainer

COUNT = 6


def loss(model, x, y):
    logits = model(x)
    return nn.functional.cross_entropy(logits, y), {
        "accuracy": (logits.argmax(1) == y).float().mean()
    }


def start_process(number):
    """Seed torch with 0, or else as it seeds itself in a program that sets no seed."""
    torch.manual_seed(number << 32 | number)


def build(static, device="cpu", seed=0, rate=0.05, **options):
    """Return a trainer and the arguments of ``fit``. A resume replaces all that the seed gives."""
    data = torch.Generator().manual_seed(0)
    x = torch.randn(41, 4, generator=data)
    y, ids = (x[:, 0] * x[:, 1] > 0).long(), torch.arange(41)
    start_process(seed), random.seed(seed), np.random.seed(seed)
    models = {
        f"m{k}": nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1 + k / 20), nn.Linear(8, 2)
        )
        for k in range(COUNT)
    }
    adam = partial(torch.optim.Adam, lr=rate, eps=1e-3)
    trainer = ParallelTrainer(models, adam, loss, static=static, devices=device, **options)
    training, held_out = (
        Each([ids[(ids % 3 == k % 3) == is_out] for k in range(COUNT)]) for is_out in (False, True)
    )

    def on_epoch(history):
        for optimizer in trainer.optimizers.values():
            optimizer.param_groups[0]["lr"] *= 1 + (random.random() + np.random.rand()) / 100
        if len(history.train) == 2:
            trainer.stop("m1")

    return trainer, {
        "batches": Batches(
            x,
            y,
            batch_size=8,
            rows=training,
            shuffle="each",
            generator=torch.Generator().manual_seed(seed),
        ),
        "validation": Batches(x, y, batch_size=16, rows=held_out),
        "schedulers": partial(StepLR, step_size=2, gamma=0.8),
        "monitor": "accuracy",
        "mode": "max",
        "patience": 4,
        "restore_best": True,
        "on_epoch": on_epoch,
    }


def outcome(trainer, history):
    return trainer.state_dict(), history.to_dict(), history.best_epoch


def die_at(count, names):
    """Kill this process on that many-th call of a function with one of the names, or of any."""

    def on_call(frame, event, argument):
        nonlocal count
        name = getattr(argument, "__name__", "") if event == "c_call" else frame.f_code.co_name
        count -= not names or name in names
        if count <= 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(on_call)


if __name__ == "__main__":
    path, static, epochs = sys.argv[1], sys.argv[2] == "True", int(sys.argv[3])
    torch.set_num_threads(1)
    build(static)[0].optimizers["m0"].step()  # This imports what every child would.
    choose, kills = random.Random(0), 0
    while True:
        moment = (choose.randint(1, 300_000), ())
        if kills % 4 == 1:  # Torch asks for each storage's size just before it writes that.
            moment = choose.randint(100, 1500), ("nbytes",)
        elif kills % 4 == 3:
            moment = 2, ("fsync",)
        if (child := os.fork()) == 0:
            trainer, arguments = build(static, seed=kills if os.path.exists(path) else 0)
            if kills < 8:  # Each kind of moment twice.
                die_at(*moment)
            history = trainer.fit(epochs=epochs, checkpoint=path, resume=True, **arguments)
            sys.setprofile(None)
            torch.save(outcome(trainer, history), f"{path}.outcome")
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            print(kills)
            sys.exit(status)
        kills += 1
