"""``ParallelTrainer``: many models, each with its optimizer, trained at the same time."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..branches.execution.transfer import gather
from ..branches.merge import Merge
from ..core import trees
from ..core.distributed.ranks import Ranks
from ..core.each import Call, Each
from ..core.pickles import public
from ..core.placement import Devices, size_in_bytes, weights_of
from ..core.reasons import Cause
from ..core.runtime import generators
from ..core.summary import Inventory, Summary, in_one_line
from ..replay.guards import keys
from . import arguments, checkpoint
from .eager import EagerTrainer
from .explain import summarize
from .handle import TrainerHandle
from .learner import Job, Learner, Outcome
from .results import Results
from .static.replayer import TrainerCall, TrainerReplayer
from .sweep import own_loop, passes
from .sweep.feed import Feed
from .sweep.fit import Fit, FitOptions
from .sweep.history import History


@public
class ParallelTrainer:
    """Trains many models at once, and leaves each with the weights that a plain loop would give.

    >>> from torch.optim import Adam
    >>> models = [nn.Linear(4, 1) for _ in range(3)]
    >>> trainer = ParallelTrainer(models, Adam, nn.MSELoss(), devices="auto", static=True)
    >>> trainer.step(torch.randn(8, 4), Each(torch.randn(3, 8, 1))).shape
    torch.Size([3])

    The models and optimizers stay the live objects. Use, change and save them at any time.

    Args:
        models: A sequence or a mapping of modules.
        optimizers: One for each model, or a function from a model's parameters to its optimizer.
        loss: A function ``loss(model, *args, **kwargs)`` that returns a scalar or
            ``(scalar, extra)``. Or a criterion, applied as ``criterion(model(x), y)``. Or ``Each``
            of these.
        devices: ``None`` leaves each model where it is. ``"auto"`` spreads them over the visible
            accelerators. Or one device, one for each model, or fewer to spread them over.
        static: Whether to fuse like models, and to replay a GPU's work as one CUDA graph, where
            that gives the same results.
        clip_grad_norm: The largest norm of each model's gradient, or ``Each`` of them.
        autocast: ``torch.bfloat16``, or ``torch.float16``, for which each model gets a scaler.
        accumulate: Update on every so many calls of ``step``, on the mean gradient.
        shard: A process group. Each rank is given all models, trains its share, and gets all
            losses. Every rank then has to make every call.
    """

    _is_unpickled = False  # A stored trainer opens even if it has one model several times.

    def __init__(
        self,
        models: Iterable[nn.Module] | Mapping[str, nn.Module] | nn.ModuleDict,
        optimizers: Iterable[Optimizer] | Mapping[str, Optimizer] | Callable[..., Optimizer],
        loss: Callable[..., Any] | Each,
        *,
        devices: Devices = None,
        static: bool = False,
        clip_grad_norm: float | Each | None = None,
        autocast: torch.dtype | None = None,
        accumulate: int = 1,
        shard: Any = None,
    ) -> None:
        self._named, self._static = isinstance(models, Mapping | nn.ModuleDict), static
        self._ranks = ranks = Ranks(shard)
        with ranks.together("ParallelTrainer") as collective:
            if not isinstance(static, bool):
                raise TypeError(f"static must be True or False, not {static!r}.")
            named = arguments.by_name(models)
            recipes = arguments.checked_recipes(list(named), clip_grad_norm, autocast, accumulate)
            self._shard, place = arguments.enlist(
                named, optimizers, loss, devices, recipes, ranks, self._is_unpickled
            )
            collective.result = list(named), self._shard.owners, recipes
        collective.check_agreement("models or options", "Build all models on every rank.")
        with ranks.together("ParallelTrainer"):
            self._learners, self._criteria = place()
        self._eager = EagerTrainer(self._learners, self._shard.own)
        self._everyone = tuple(range(len(self._learners)))
        self._mask = np.ones(len(self._learners), bool)
        self._active = torch.from_numpy(self._mask)
        self._choice = self._mask.tobytes(), self._everyone
        self._has_extras = self._is_fitting = False
        self._history: History | None = None
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        """Free the recordings, and warm up again on the next call."""
        self._replayer = TrainerReplayer(self._learners, self._eager) if self._static else None

    def stop_recording(self) -> None:
        """Keep the recordings, and until ``reset`` run all other kinds of call eagerly."""
        if self._replayer is not None:
            self._replayer.stop_recording()

    # What it holds

    def _in_order(self, values: Iterable[Any]) -> Any:
        return dict(zip(self._eager.names, values, strict=True)) if self._named else list(values)

    def _fixed(self, values: Iterable[Any]) -> Any:
        return MappingProxyType(self._in_order(values)) if self._named else tuple(values)

    @property
    def models(self) -> Any:
        """The models: a tuple, or a mapping if they have names."""
        return self._fixed(learner.model for learner in self._learners)

    @property
    def optimizers(self) -> Any:
        """The optimizers, in the form of ``models``."""
        return self._fixed(learner.optimizer for learner in self._learners)

    @property
    def devices(self) -> Any:
        """Each model's device, as a list or dict of strings. None stands for several devices."""
        self._eager.locate()
        return self._in_order(learner.device and str(learner.device) for learner in self._learners)

    @property
    def ranks(self) -> Any:
        """The rank in ``shard`` that trains each model, in the form of ``devices``."""
        return self._in_order(self._shard.owners)

    @property
    def active(self) -> Tensor:
        """A writable mask, on the CPU, of the models that ``step`` trains."""
        return self._active

    @active.setter
    def active(self, mask: Tensor | Sequence[bool] | np.ndarray) -> None:
        values = torch.as_tensor(mask, device="cpu")
        if values.dtype is not torch.bool or values.shape != self._active.shape:
            raise ValueError(
                f"active must be {len(self)} booleans, one for each model, but is "
                f"{values.dtype} of shape {tuple(values.shape)}."
            )
        self._mask[:] = values.numpy()

    def stop(self, *names_or_indices: Any) -> None:
        """Make these models inactive. They then cost nothing, and keep their weights."""
        self._mask[arguments.indices_of(names_or_indices, self._eager.names)] = False

    @property
    def history(self) -> History | None:
        """The history of the latest ``fit``, also if that was interrupted."""
        return self._history

    def __len__(self) -> int:
        return len(self._learners)

    def _users_state(self) -> tuple[Any, ...]:
        parts = ((learner.model, learner.loss, learner.pending) for learner in self._learners)
        return self._mask.tobytes(), *parts

    # One call

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Do ``zero_grad``, loss, ``backward``, clipping and ``optimizer.step`` for each model.

        Returns:
            The losses as one detached tensor, with NaN for models that are not active. If the
            loss returns a pair, also an ``Each`` of the extra values, on their models' devices.
        """
        extras: dict[int, Any] = {}
        args, mask = own_loop.resolved(args, self._eager.names, self._mask)
        losses, has_extras = self._all_losses("step", Job.TRAIN, (args, kwargs), mask, extras)
        if has_extras is not None:
            self._has_extras = has_extras
        return (losses, self._each(extras)) if self._has_extras else losses

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return every model's loss, in eval mode and without gradients.

        Given ``Batches`` or a loader, it is the mean over all their samples.
        """
        with self._evaluating():
            if passes.are_batches(self._learners, Job.EVALUATE, (args, kwargs)):
                run = partial(passes.evaluate_all, handle_of(self), args[0])
                return (self._shard.losses("evaluate", run) if self._ranks.is_group else run())[0]
            args, mask = own_loop.resolved(args, self._eager.names, np.ones_like(self._mask))
            return self._all_losses("evaluate", Job.EVALUATE, (args, kwargs), mask, {})[0]

    def predict(
        self,
        /,
        *args: Any,
        merge: str | Callable[[Any], Any] | None = None,
        dim: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call every model, in eval mode and without gradients.

        Given ``Batches`` or a ``DataLoader``, it joins the outputs for all their rows.

        Returns:
            An ``Each`` of the outputs, on their models' devices. With ``merge`` and ``dim``, which
            are those of ``ParallelBranches``, their merge on the device of the losses.
        """
        how = Merge.checked(merge, dim)

        def compute() -> dict[int, Any]:
            if passes.are_batches(self._learners, Job.PREDICT, (args, kwargs)):
                return passes.predict_all(handle_of(self), args[0])
            resolved, mask = own_loop.resolved(args, self._eager.names, np.ones_like(self._mask))
            return self._run(Job.PREDICT, (resolved, kwargs), mask)[0].extras

        with self._evaluating():
            if self._ranks.is_group:
                by_index, home = self._shard.outputs(compute, self._eager.home)
            else:
                by_index, home = compute(), self._eager.home
            outputs = self._each(by_index)
            if merge is None:
                return outputs
            at_home = [gather(output, home) for output in outputs]
            return how(at_home, self._eager.names, named=self._named)

    def _each(self, values: dict[int, Any]) -> Each:
        return Each(self._in_order(map(values.get, self._everyone)))

    def _all_losses(
        self, name: str, job: Job, call: Call, mask: np.ndarray, extras: dict[int, Any]
    ) -> tuple[Tensor, bool | None]:
        """Run a call, fill in this rank's extras, and return the losses of all ranks.

        Also return whether the losses came with extra values, or None if no model ran.
        """

        def compute() -> tuple[Tensor, bool | None]:
            (results,) = self._run(job, call, mask)
            extras.update(results.extras if job is Job.TRAIN else ())
            losses = results.losses(self._everyone, self._eager.home)
            return losses, bool(extras) if self._choice[1] else None

        return self._shard.losses(name, compute) if self._ranks.is_group else compute()

    def _run(self, job: Job, source: Call | Feed, mask: np.ndarray) -> list[Results]:
        """Run the job on the models that are in the mask and belong to this rank."""
        if job is Job.TRAIN:
            width = source.width if isinstance(source, Feed) else passes.width_of(source[0])
            if width != self._learners[0].width:
                for learner in self._learners:
                    learner.width = width
        if self._ranks.size == 1:
            return self._run_here(job, source, mask)
        with self._shard.own_draws({learner.device for learner in self._learners}):
            return self._run_here(job, source, mask & self._shard.own)

    def _run_here(self, job: Job, source: Call | Feed, mask: np.ndarray) -> list[Results]:
        with self._lock:
            generators.separate(self._eager.accelerators)
            self._criteria.refresh()
            key = mask.tobytes()
            if key != self._choice[0]:
                self._choice = key, tuple(np.flatnonzero(mask).tolist())
            call = TrainerCall(job, source, self._choice[1], key, self._is_fitting)
            if not isinstance(source, Feed):
                return [self._run_once(call)]
            results = []
            while source.step < source.stop:
                results.append(self._run_once(call))
                source.move_to(source.step + results[-1].steps, source.stop)
            return results

    def _run_once(self, call: TrainerCall) -> Results:
        if self._replayer is not None and not keys.must_run_eagerly():
            if (criterion := self._criteria.stateful()) is not None:
                self._replayer.stop([Cause.STATEFUL_CRITERION(type(criterion).__name__)])
            return self._replayer(call)
        results = Results()
        results.add(self._eager.run_plainly(call.job, call.call, call.chosen))
        return results

    def _compute(self, learner: Learner, job: Job, call: Call) -> Outcome:
        call = trees.substitute(call, {id(t): t.clone() for t in trees.tensors_in(call)})
        with self._lock, keys.eagerly():
            self._criteria.refresh()
            return self._eager.run({learner.index: partial(learner.compute, job)}, call, None)[
                learner.index
            ]

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        before, self._is_fitting = self._is_fitting, True
        try:
            if self._replayer is not None:
                self._replayer.forget_dead_feeds()
            yield
        finally:
            self._is_fitting = before

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        roots = list(dict.fromkeys(m for learner in self._learners for m in learner.modules))
        with self._lock, torch.no_grad():
            modes = [(root, root.training) for root in roots]
            flags = [(module, module.training) for root in roots for module in root.modules()]
            try:
                for root in roots:
                    root.eval()
                yield
            finally:
                for root, mode in modes:
                    root.train(mode)  # A module may do more in there than set its flag.
                for module, flag in flags:
                    if module.training != flag:
                        module.training = flag

    # Whole runs

    def fit(
        self,
        batches: Iterable[Any] | Each,
        epochs: int = 1,
        *,
        validation: Iterable[Any] | Each | None = None,
        prepare: Callable[..., Any] | None = None,
        schedulers: Any = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        patience: int | None = None,
        min_delta: float = 0.0,
        restore_best: bool = False,
        progress: bool | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        on_epoch: Callable[[History], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> History:
        """Train the active models for some epochs.

        Args:
            batches: ``Batches``, or a loader whose batches are tuples of ``step``'s arguments. Or
                ``Each`` of loaders, which may differ in length.
            validation: The same, to evaluate after each epoch. Its values, or without it those of
                the training, decide what is an improvement.
            prepare: Turns a batch into the arguments, as ``prepare(*batch)``.
            schedulers: One for each model, or a function from an optimizer to its scheduler.
            scheduler_interval: ``"epoch"``, or ``"step"`` for after each update.
            patience: Make a model inactive after this many epochs without an improvement.
            min_delta: How much better than the best value an improvement has to be.
            restore_best: At the end, or after an error, give each model its best epoch's state.
            progress: Whether to show a bar. By default, on a terminal and in a notebook.
            monitor: The metric that is watched in place of the loss. A loss gives metrics by
                returning ``(loss, {name: scalar})``.
            mode: Whether its ``"min"`` or its ``"max"`` is best. Any metric but the loss needs it.
            on_epoch: Called after each epoch with the history so far. It may stop models.
            checkpoint: A file that is written after each epoch.
            resume: Go on from that file, if it exists, up to ``epochs`` in all.
        """
        options = FitOptions(
            batches,
            epochs,
            validation,
            prepare,
            schedulers,
            scheduler_interval,
            patience,
            min_delta,
            restore_best,
            progress,
            monitor,
            mode,
            on_epoch,
            checkpoint,
            resume,
        )
        run = Fit(handle_of(self), options)
        try:
            run.run()
        finally:
            self._history = run.history()
        return self._history

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all that a run needs to resume, as plain data and CPU tensors."""
        copies: dict[Hashable, Any] = {}
        with self._lock, self._ranks.together("state_dict") as collective:
            collective.result = {
                learner.index: (
                    checkpoint.part_of(learner, copies),
                    bool(self._mask[learner.index]),
                )
                for learner in self._learners
                if self._shard.own[learner.index]
            }
        return checkpoint.joined(self._shard.merged(collective.results), self._learners[0].recipe)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a ``state_dict``, on any devices. A state that does not fit changes nothing."""
        with self._lock:
            with self._ranks.together("load_state_dict"):
                saved = checkpoint.checked(self._learners, state)
            together = self._ranks.together("load_state_dict")
            checkpoint.load(self._learners, self._mask, saved, together)

    # Showing and copying

    def _summary(self) -> Summary:
        self._eager.locate()
        latest = self._replayer.status.latest if self._replayer else None
        eager, active = self._eager, self._mask.tolist()
        state = eager.home, active, latest, self._shard, eager.depth, eager.pace
        return summarize(self._learners, *state)

    def __branchpar_inventory__(self) -> Inventory:
        summary, learners = self._summary(), {learner.name: learner for learner in self._learners}
        states = {n: trees.tensors_in(dict(x.optimizer.state)) for n, x in learners.items()}
        return Inventory.of_rows(
            summary,
            {name: weights_of(learner.model) for name, learner in learners.items()},
            self.devices,
            is_static=self._static,
            state_bytes={name: size_in_bytes(state) for name, state in states.items()},
            scheduler=self._eager,
        )

    def __repr__(self) -> str:
        return in_one_line(self._summary())

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks.is_group:
            raise TypeError(
                "a trainer with shard= has only its own rank's weights, so it cannot be copied or "
                "pickled.\nCall state_dict() on all ranks, and save that."
            )
        learners = self._learners
        options = {"static": self._static, **vars(learners[0].recipe)}
        if len(set(clips := [learner.recipe.clip_grad_norm for learner in learners])) > 1:
            options["clip_grad_norm"] = Each(clips)
        return {
            "format": checkpoint.FORMAT,
            "models": self._in_order(learner.model for learner in learners),
            "optimizers": [learner.optimizer for learner in learners],
            "losses": self._criteria.originals,
            "options": options,
            "active": self._mask.tolist(),
            "windows": list(map(checkpoint.window_of, learners)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoint.check_format(state)
        arguments = state["models"], state["optimizers"], Each(state["losses"])
        self._is_unpickled = True
        ParallelTrainer.__init__(self, *arguments, **state["options"])
        self.active = state["active"]
        for learner, window in zip(self._learners, state["windows"], strict=True):
            checkpoint.restore_window(learner, window)


def handle_of(trainer: ParallelTrainer) -> TrainerHandle:
    return TrainerHandle(
        trainer._learners,
        trainer._named,
        trainer._mask,
        trainer._shard,
        lambda: trainer._eager.home,
        trainer._run,
        trainer._compute,
        trainer._evaluating,
        trainer._fitting,
        trainer.load_state_dict,
    )
