"""Call a whole model on the chunks of a batch, for ``parallelize(chunks=...)``."""

from typing import Any

from torch import nn

from ...core.placement import stages_of
from ..chunks import Chunks
from ..execution.history import HistoryByMode
from ..layout import BranchPlacement, Layout
from ..module_index import ModuleIndex
from ..options import Options


class ModelInChunks:
    """Runs a model as a pipeline with a single task, which is spread if the model is."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._parts, self._options = {"": model}, options
        self.__name__ = type(model).__name__  # For warnings.
        self._index: ModuleIndex | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._index is None or not self._index.is_of(self._parts):
            self._index, self._histories = ModuleIndex(self._parts), HistoryByMode()
            self._chunks = Chunks(self._options.chunks, {self.__name__: self._parts[""]})
            self._make_plan(self._index)
        elif self._index.refresh():
            self._make_plan(self._index)
        calls = [(args, kwargs)]
        history = self._histories.of(calls, (self._index.switches(), self._place))
        return self._chunks.run(self._plan, history, None, calls, set())[0]

    def _make_plan(self, index: ModuleIndex) -> None:
        model, options = self._parts[""], self._options
        how = index.traits[0], index.spreads[0], stages_of(model) if options.devices else ()
        self._place = BranchPlacement("", None, False, None, *how)
        strategy: Any = "sequential" if options.strategy == "sequential" else "streams"
        self._plan = self._chunks.pipeline(Layout((self._place,), ((0,),), strategy).plan([model]))

    def _users_state(self) -> tuple[Any, ...]:
        return tuple(self._parts.values())
