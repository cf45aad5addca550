"""5-fold cross-validation of 6 learning rates by 3 dropout rates on scikit-learn's digits.

Run it with `python examples/sweep.py`. It needs `pip install -e ".[examples]"`. It keeps a
checkpoint and a plot in the current folder, and goes on from there if it was interrupted.
"""

from itertools import product
from pathlib import Path

import pandas
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold
from torch import nn

from branchpar import Batches, Each, ParallelTrainer

RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
DROPOUTS = (0.1, 0.3, 0.5)
FOLDS = 5


def loss(model, x, y):
    logits = model(x)
    accuracy = (logits.argmax(1) == y).float().mean()
    return nn.functional.cross_entropy(logits, y), {"accuracy": accuracy}


def main(folder=Path(), epochs=30):
    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    folds = list(KFold(FOLDS, shuffle=True, random_state=0).split(x))
    grid = pandas.DataFrame(product(RATES, DROPOUTS, range(FOLDS)), columns=["lr", "p", "fold"])

    models, optimizers = {}, {}
    for lr, p, fold in grid.itertuples(index=False):
        name = f"lr={lr} p={p} #{fold}"
        models[name] = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(p), nn.Linear(32, 10))
        optimizers[name] = torch.optim.Adam(models[name].parameters(), lr)
    trainer = ParallelTrainer(models, optimizers, loss, devices="auto", static=True)

    training, held_out = (Each([folds[fold][part] for fold in grid.fold]) for part in (0, 1))
    history = trainer.fit(
        Batches(x / 16, y, batch_size=128, rows=training, shuffle="each"),
        epochs,
        validation=Batches(x / 16, y, batch_size=512, rows=held_out),
        monitor="accuracy",
        mode="max",
        patience=5,
        restore_best=True,
        checkpoint=folder / "sweep.pt",
        resume=True,
    )

    print(history)
    table = grid.assign(accuracy=history.best_values).pivot_table("accuracy", "lr", "p")
    print(f"\nThe best accuracy on held-out rows, as a mean over the folds:\n\n{table.round(3)}")
    history.plot().figure.savefig(folder / "sweep.png")
    return history, table


if __name__ == "__main__":
    main()
