"""5 folds by 12 learning rates on scikit-learn's digits: 60 models, each stopped at its own best.

Run it with `python examples/sweep.py`. It needs `pip install -e ".[examples]"`.
"""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn

from branchpar import Each, ParallelTrainer

FOLDS = 5
RATES = torch.logspace(-3.5, -0.5, 12).tolist()
EPOCHS = 30
BATCHES = 4


def main():
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)

    # Folds of one size let all the models run as one. Each model has a row of indices.
    folds = torch.randperm(len(images))[: len(images) // FOLDS * FOLDS].view(FOLDS, -1)
    others = torch.stack([folds.roll(-fold, 0)[1:].flatten() for fold in range(FOLDS)])
    training, held_out = (rows.repeat(len(RATES), 1).to(device) for rows in (others, folds))

    rates = [rate for rate in RATES for _ in range(FOLDS)]
    models = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in rates]
    optimizers = [torch.optim.Adam(m.parameters(), r) for m, r in zip(models, rates, strict=True)]
    trainer = ParallelTrainer(
        models, optimizers, nn.CrossEntropyLoss(), devices="auto", static=True
    )

    start = time.perf_counter()
    history = trainer.fit(
        list(training.chunk(BATCHES, 1)),
        EPOCHS,
        validation=[held_out],
        prepare=lambda rows: (Each(images[rows]), Each(labels[rows])),
        patience=3,
        min_delta=1e-3,
        restore_best=True,
    )
    guesses = trainer.predict(Each(images[held_out]), merge="stack").argmax(2)
    accuracies = (guesses == labels[held_out]).float().view(len(RATES), -1).mean(1).tolist()

    best = history.validation[history.best_epoch, range(len(models))]
    losses, epochs = (x.view(-1, FOLDS).mean(1) for x in (best, history.best_epoch.double()))
    print(f"{len(models)} models in {time.perf_counter() - start:.1f} s. Means over the folds:\n")
    print("learning rate  best epoch  validation loss  accuracy")
    for row in zip(RATES, epochs, losses, accuracies, strict=True):
        print("{:13.4f}  {:10.1f}  {:15.3f}  {:8.1%}".format(*row))
    return history, accuracies[losses.argmin()]


if __name__ == "__main__":
    main()
