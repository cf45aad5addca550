"""``History``: the losses and metrics of a run, as tensors, columns, a table and a plot."""

import html
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from torch import Tensor

from ...core.pickles import public
from ...core.printing import Report, fitted_to
from ...core.summary import plural, printable

_MOST_ROWS, _MOST_VALUES, _MOST_LABELS = 20, 4, 10
_WIDEST_NAME, _WIDEST_TITLE = 22, 10


@public
@dataclass(frozen=True, eq=False, repr=False)
class History(Report):
    """The losses and metrics of ``ParallelTrainer.fit``: CPU tensors with a column for each model.

    Attributes:
        train: A row for each epoch that ran: the mean loss of a sample. NaN if a model has stopped.
        validation: The same for the validation batches. All NaN if there were none.
        best_epoch: For each model, the row of its last improvement, or -1 if it had none.
        train_metrics: The same as ``train`` for each metric that the loss returns, by name.
        validation_metrics: The same as ``validation``.
        names: The models' names, or None if they were given as a sequence.
        monitor: The metric that decides what is best, or None for the loss.
        mode: Whether that is its ``"min"`` or its ``"max"``.
        epochs: For each model, how many epochs it was trained.
    """

    train: Tensor
    validation: Tensor
    best_epoch: Tensor
    train_metrics: dict[str, Tensor] = field(default_factory=dict)
    validation_metrics: dict[str, Tensor] = field(default_factory=dict)
    names: tuple[str, ...] | None = None
    monitor: str | None = None
    mode: str = "min"
    epochs: Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.epochs is None:
            object.__setattr__(self, "epochs", (~self.train.isnan()).sum(0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. Fields that an older one lacks get their defaults."""
        History.__init__(self, **{f.name: state[f.name] for f in fields(self) if f.name in state})

    @property
    def monitored(self) -> Tensor:
        """The monitored loss or metric by epoch and model: from validation, or else training."""
        if self.monitor is None:
            return self.validation if self._is_validated else self.train
        metrics = self.validation_metrics if self._is_validated else self.train_metrics
        return metrics.get(self.monitor, self.train * np.nan)

    @property
    def _is_validated(self) -> bool:
        return bool(self.validation_metrics) or not self.validation.isnan().all()

    @property
    def best_values(self) -> Tensor:
        """Each model's monitored value at its best epoch, or NaN if it had none."""
        return self.train.new_tensor(self._at_best(self.monitored))

    def _at_best(self, values: Tensor) -> np.ndarray:
        padded = np.vstack([values.numpy(), np.full(len(self.best_epoch), np.nan)])
        return padded[self.best_epoch.numpy(), np.arange(padded.shape[1])]

    def _ranking(self) -> list[int]:
        values = self._at_best(self.monitored)
        return np.argsort(values if self.mode == "min" else -values, kind="stable").tolist()

    @property
    def _labels(self) -> list[Any]:
        return list(self.names or range(len(self.best_epoch)))

    @property
    def best(self) -> str | int | None:
        """The name or index of the model with the best value, or None if none has a value."""
        first = self._ranking()[0]
        return self._labels[first] if self.best_epoch[first] >= 0 else None

    def _series(self) -> dict[str, Tensor]:
        series = {"train": self.train, "validation": self.validation}
        for part in ("train", "validation"):
            metrics = getattr(self, f"{part}_metrics")
            series |= {f"{part}_{name}": values for name, values in metrics.items()}
        return series

    def to_dict(self) -> dict[str, list[Any]]:
        """Return columns for ``pandas.DataFrame``, with a row for each epoch and model."""
        epochs, labels = len(self.train), self._labels
        columns = {
            "model": labels * epochs,
            "epoch": np.arange(epochs).repeat(len(labels)).tolist(),
        }
        return columns | {name: table.flatten().tolist() for name, table in self._series().items()}

    # Showing it

    @property
    def _monitored_name(self) -> str:
        part = "validation" if self._is_validated else "train"
        return f"{part} {self.monitor or 'loss'}"

    def _headline(self) -> str:
        epochs = int(self.epochs.max())
        start = f"{plural(len(self.best_epoch), 'model')}, {plural(epochs, 'epoch')}."
        if failed := int((self.train.isfinite().sum(0) < self.epochs).sum()):
            start += (
                f" The training loss of {plural(failed, 'model')} was not finite: look for NaN in "
                "the data, or lower the learning rate."
            )
        if self.best is None:
            return start
        best = f"{'lowest' if self.mode == 'min' else 'highest'} {self._monitored_name}"
        return printable(f"{start} The {best} is that of model {self.best!r}.")

    def _table(self, most_values: int | None = None) -> Iterator[list[str]]:
        """Yield the titles, and then the best models with their values at their best epochs."""
        series = {self._monitored_name: self.monitored}
        for part in ("validation", "train")[not self._is_validated :]:
            metrics = {"loss": getattr(self, part)} | getattr(self, f"{part}_metrics")
            series |= {f"{part} {name}": values for name, values in metrics.items()}
        titles = list(series)[:most_values]
        values = [self._at_best(series[title]) for title in titles]
        epochs, labels = self.epochs.tolist(), self._labels
        yield [
            "Model",
            "Epochs",
            "Best",
            *(printable(title.capitalize()[0] + title[1:]) for title in titles),
        ]
        for index in self._ranking()[:_MOST_ROWS]:
            best = int(self.best_epoch[index])
            start = [
                printable(str(labels[index])),
                str(epochs[index]),
                str(best) if best >= 0 else "-",
            ]
            yield start + [f"{column[index]:.4g}" for column in values]

    def _footer(self) -> str:
        more = len(self.best_epoch) - _MOST_ROWS
        rest = f" to_dict() has the other {more} too." if more > 0 else ""
        return f"Values are those of each model's best epoch.{rest}"

    def _renderables(self, console: Any, options: Any) -> Iterator[Any]:
        from rich import box
        from rich.table import Table
        from rich.text import Text

        titles, *rows = self._table(_MOST_VALUES)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for position, title in enumerate(titles):
            lines = (fitted_to(heading, _WIDEST_TITLE).rstrip() for heading in title.split(" ", 1))
            line = Text("\n".join(lines))
            table.add_column(line, justify="right" if position else "left", no_wrap=True)
        for name, *cells in rows:
            table.add_row(
                Text(fitted_to(name, _WIDEST_NAME if titles[6:] else 32).rstrip()), *cells
            )
        yield from (Text(self._headline()), "", table, "", Text(self._footer()))

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        titles, *rows = self._table()
        body = "".join(row("td", cells) for cells in rows)
        table = f"<table><thead>{row('th', titles)}</thead><tbody>{body}</tbody></table>"
        return f"<p>{html.escape(self._headline())}</p>{table}<p>{self._footer()}</p>"

    def plot(self, metric: str | None = None, *, ax: Any = None) -> Any:
        """Draw each model's curve with matplotlib, and return the axes.

        Args:
            metric: A column of ``to_dict``, or a metric's name. By default, the monitored value.
            ax: The axes to draw on. By default, those of a new figure.
        """
        series = self._series() | self.train_metrics | self.validation_metrics
        if metric is not None and metric not in series:
            raise ValueError(f"there is no {metric!r} to plot.\nChoose from {list(series)}.")
        values = (self.monitored if metric is None else series[metric]).numpy()
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots()[1]
        ranking, labels = self._ranking(), self._labels
        lines = {}
        for place, index in enumerate(ranking):
            style: Any = {"color": "0.8", "linewidth": 0.8, "zorder": 1}
            if place < _MOST_LABELS:
                best = int(self.best_epoch[index])
                style = {
                    "marker": "o",
                    "markevery": [best] * (best >= 0),
                    "zorder": 2 + 1 / (place + 1),
                }
            (lines[index],) = ax.plot(values[:, index], **style)
        shown = ranking[:_MOST_LABELS]
        legend = ax.legend([lines[i] for i in shown], [" "] * len(shown), fontsize="small")
        for text, index in zip(legend.get_texts(), shown, strict=True):
            text.set(text=printable(str(labels[index])), parse_math=False)
        ax.set_xlabel("epoch")
        ax.set_ylabel(printable(metric or self._monitored_name), parse_math=False)
        ax.xaxis.get_major_locator().set_params(integer=True)
        return ax
