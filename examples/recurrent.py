"""Three float64 GRU cells, each with its own signal, that carry their state from step to step.

Run it with `python examples/recurrent.py`.
"""

import copy
import time

import torch
from torch import nn

from branchpar import Each, ParallelTrainer, describe

STEPS = 60
LENGTH = 10  # Time steps between two updates.
BATCH = 31
WIDTH = 32


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x, h):
        h = self.cell(x, h)
        return self.head(h), h


def forecast_error(model, window, h):
    """Return the loss, and the state that the next window starts from."""
    forecasts = []
    for x in window[:-1]:
        forecast, h = model(x, h)
        forecasts.append(forecast)
    return nn.functional.mse_loss(torch.stack(forecasts), window[1:]), h


def make_optimizer(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def with_a_loop(models, windows, states):
    optimizers, losses = [make_optimizer(model.parameters()) for model in models], []
    for window in windows:
        for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            optimizer.zero_grad()
            loss, h = forecast_error(model, window[index], states[index])
            loss.backward()
            optimizer.step()
            states[index] = h.detach()
            losses.append(loss.detach())
    return torch.stack(losses).view(-1, len(models))


def with_a_trainer(models, windows, states):
    trainer = ParallelTrainer(models, make_optimizer, forecast_error, devices="auto", static=True)
    h, history = Each(states), []
    for window in windows:
        losses, h = trainer.step(Each(window), h)
        history.append(losses)
    print(f"\n{describe(trainer)}\n")
    return torch.stack(history)


def main():
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    times = torch.arange(STEPS * LENGTH + 1.0)[:, None, None]
    signals = [torch.sin(pace * times + 7 * torch.rand(BATCH, 3)) for pace in (0.1, 0.2, 0.3)]
    signals = torch.stack(signals).to(device, torch.float64)
    windows = [signals[:, step * LENGTH :][:, : LENGTH + 1] for step in range(STEPS)]
    models = [Forecaster().to(device, torch.float64) for _ in signals]

    losses = {}
    for name, train in {"loop": with_a_loop, "trainer": with_a_trainer}.items():
        start, states = time.perf_counter(), [signals.new_zeros(BATCH, WIDTH) for _ in models]
        losses[name] = train(copy.deepcopy(models), windows, states).cpu()
        last = ", ".join(f"{loss:.8f}" for loss in losses[name][-1])
        print(f"{name:<8} last losses {last}, {time.perf_counter() - start:.1f} s")
    return losses


if __name__ == "__main__":
    main()
