"""One regressor for each pixel in the middle of a digit, all from the same surrounding pixels.

Run it with `python examples/regressors.py`. It needs `pip install -e ".[examples]"`.
"""

import copy
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

from branchpar import Each, ParallelTrainer, describe

EPOCHS = 12
BATCH = 64


def make_optimizer(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def with_a_loop(models, batches, held_out):
    optimizers = [make_optimizer(model.parameters()) for model in models]
    for _ in range(EPOCHS):
        for x, targets in batches:
            for model, optimizer, y in zip(models, optimizers, targets, strict=True):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
    with torch.no_grad():
        return torch.stack([model(held_out) for model in models]), None


def with_a_trainer(models, batches, held_out):
    trainer = ParallelTrainer(models, make_optimizer, nn.MSELoss(), devices="auto", static=True)
    trainer.fit([(x, Each(targets)) for x, targets in batches], EPOCHS)
    return trainer.predict(held_out, merge="stack"), describe(trainer)


def main():
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    images = torch.tensor(load_digits().images / 16, dtype=torch.float32)
    images = images[torch.randperm(len(images))]
    is_target = torch.zeros(8, 8, dtype=torch.bool)
    is_target[1:7:2, 2:6] = True
    x, targets = images[:, ~is_target].to(device), images[:, is_target].T[..., None].to(device)
    count = 22 * BATCH
    batches = list(zip(x[:count].split(BATCH), targets[:, :count].split(BATCH, 1), strict=True))
    models = [
        nn.Sequential(nn.Linear(x.shape[1], 32), nn.Tanh(), nn.Linear(32, 1)) for _ in targets
    ]

    scores, answers = {}, targets[:, count:]
    for name, train in {"loop": with_a_loop, "trainer": with_a_trainer}.items():
        start = time.perf_counter()
        outputs, report = train([m.to(device) for m in copy.deepcopy(models)], batches, x[count:])
        scores[name] = (1 - (outputs - answers).pow(2).mean((1, 2)) / answers.var((1, 2))).cpu()
        seconds = time.perf_counter() - start
        print(f"{name:<8} median held-out R² {scores[name].median():.3f}, {seconds:.1f} s")
    print(f"\n{report}")
    return scores, report


if __name__ == "__main__":
    main()
