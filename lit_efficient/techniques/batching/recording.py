"""This module holds back what micro-batches log, return and feed to metrics, and passes it on once for the batch."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import tree
from lit_efficient.core.devices import Number
from lit_efficient.techniques.batching import metrics
from lit_efficient.techniques.batching.appending import Appends
from lit_efficient.techniques.batching.join_rules import JoinRules
from lit_efficient.techniques.batching.joining import Part
from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.weighting import Weighting


class Key(NamedTuple):
    """Names one value of a step. ``call`` numbers the calls that one micro-batch makes with the same name."""

    kind: Literal["logged", "returned", "appended", "metric"]
    name: str
    call: int = 0
    detail: Hashable = None

    def __str__(self) -> str:
        is_plain = self.kind in ("metric", "appended") or self[2:] in ((0, None), (0, (self.name,)))
        return f"{self.kind} {self.name!r}" + ("" if is_plain else f" {self[2:]}")


@dataclass(frozen=True)
class _Final:
    """A value that needs no joining, but can be had only after the last micro-batch."""

    get: Callable[[], Any]


class Recorder:
    """Starts recordings on one module, and keeps what they have in common."""

    def __init__(self, module: LightningModule) -> None:
        self.module, self.metrics = module, metrics.Metrics(module)
        self._once_a_call: set[str] = set()

    @contextmanager
    def record(self, rows: int, *, split: bool) -> Iterator["Recording"]:
        """Metrics are left alone unless the batch is ``split``, or they would talk to other ranks in a step."""
        recording = Recording(self.metrics, Appends(self.module, self._once_a_call) if split else None, rows)
        watched = self.metrics.find(only_talking=not split) if split or self.module.trainer.world_size > 1 else {}
        with Attachments() as attachments:
            attachments.wrap(self.module, "log", recording.hold_log)
            for name, metric in watched.items():
                if isinstance(metric, Metric):  # ranks have different numbers of micro-batches
                    attachments.set(metric, "dist_sync_on_step", False)
                for method in ("forward", "update"):
                    attachments.wrap(metric, method, partial(recording.watch_metric, name, method))
                for method in ("compute", "reset") if split else ():
                    attachments.wrap(metric, method, partial(recording.watch_reading, name))
            yield recording


class Recording:
    """What the micro-batches of one batch gave."""

    def __init__(self, found: metrics.Metrics, appends: Appends | None, rows: int) -> None:
        self._metrics, self._appends, self._rows = found, appends, rows
        self._share_of_rows = 1.0
        self._fed: set[Key] = set()
        self._doubt: str | None = None
        self._in_unit_range: dict[Key, list[Tensor]] = {}
        self.parts: dict[Key, list[Part]] = {}
        self.reductions: dict[Key, str | None] = {}
        self._log_calls: dict[Key, Callable[..., None]] = {}
        self._held_updates: dict[Key, tuple[str, Any]] = {}
        self._batch_metrics: dict[Key, metrics.AnyMetric] = {}
        self._output: Any = None
        self._inside_metric = False
        self._values: dict[Key, Any] = {}
        self._calls: Counter[tuple[str, str]] = Counter()
        self._metric_results: dict[int, tuple[Any, _Final]] = {}
        self._step_values: dict[Key, Any] = {}

    def hold_log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        key = self._next_key("logged", name)
        self._hold(key, value)
        if kwargs.get("batch_size") is not None:
            self._hold(key._replace(detail="batch_size"), kwargs.pop("batch_size"))
        self._log_calls[key] = lambda joined, **batch_size: log(name, joined, *args, **(kwargs | batch_size))
        reduction = kwargs.get("reduce_fx")
        self.reductions[key] = reduction.lower() if isinstance(reduction, str) else getattr(reduction, "__name__", None)

    def begin_micro_batch(self, micro_batch: MicroBatch) -> None:
        self._share_of_rows = len(micro_batch.rows) / self._rows

    def doubt(self, rules: JoinRules, calls: int) -> str | None:
        """After that many micro-batches: why passing on would not give what one call would have."""
        for key, flags in self._in_unit_range.items():
            if torch.stack(flags).unique().numel() > 1:
                return f"{key} may take some micro-batches for logits, and others for probabilities"
        return self._doubt or rules.doubt(self.joinable(), calls)

    def watch_reading(self, name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._inside_metric:
            self._doubt = self._doubt or f"it reads or resets the metric {name}"
        return call(*args, **kwargs)

    def watch_metric(self, name: str, method: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside_metric:  # `forward` calls `update`, and a collection its members
            return call(*args, **kwargs)
        key = self._next_key("metric", name)
        given = tree.leaves((args, kwargs), lambda node: isinstance(node, list))
        self._inside_metric = True
        try:
            if key in self._held_updates or (key not in self._fed and metrics.is_held(given, self._share_of_rows)):
                self._held_updates[key] = method, tree.replace((args, kwargs), dict.fromkeys(given))
                for path, value in given.items():
                    self._hold(key._replace(detail=path), value)
                result = self._metrics.spare(name, key.call)(*args, **kwargs) if method == "forward" else None
            else:
                result = call(*args, **kwargs)
                self._note_update(key, given)
                if method == "forward":
                    if key not in self._batch_metrics:
                        self._batch_metrics[key] = self._metrics.spare(name, key.call)
                    self._batch_metrics[key].update(*args, **kwargs)
        finally:
            self._inside_metric = False
        for path, leaf in tree.leaves(result).items():
            if isinstance(leaf, Tensor):
                self._metric_results[id(leaf)] = (leaf, _Final(partial(self._step_value, key, path)))
        return result

    def hold_output(self, micro_batch: MicroBatch, output: Any) -> None:
        """Keep what a step returned beside its loss, and what it appended to the module's lists."""
        for name, entry in self._appends.of_micro_batch(len(micro_batch.rows)).items() if self._appends else ():
            for path, leaf in entry.items():
                self._hold(Key("appended", name, detail=path), leaf)
        if not isinstance(output, Mapping):
            return
        extras = {name: value for name, value in output.items() if name != "loss"}

        def is_leaf(node: Any) -> bool:
            if not isinstance(node, list):
                return id(node) in micro_batch.origins
            is_record = (
                node
                and all(_has_rows(item, len(micro_batch.rows)) for item in node)
                and len(node) != len(micro_batch.rows)
            )
            return not is_record

        leaves = tree.leaves(extras, is_leaf)
        for path, leaf in leaves.items():
            whole = micro_batch.origins.get(id(leaf))
            key = Key("returned", str(path[0]), detail=path)
            self._hold(key, leaf if whole is None else _Final(partial(lambda value: value, whole)))
        self._output = tree.replace(extras, dict.fromkeys(leaves)) | (self._output or {})

    def end_micro_batch(self, micro_batch: MicroBatch, weights: dict[Weighting | None, Number]) -> None:
        for key, value in self._values.items():
            self.parts.setdefault(key, []).append(Part(value, micro_batch.rows, weights))
        self._values, self._calls, self._metric_results = {}, Counter(), {}

    def joinable(self) -> dict[Key, list[Part]]:
        return {key: parts for key, parts in self.parts.items() if not isinstance(parts[0].value, _Final | Metric)}

    def pass_on(self, rules: JoinRules) -> dict[str, Any] | None:
        """Update the metrics and log, once. Returns what the step returned beside its loss, if that was a mapping."""
        joined = {
            key: parts[0].value if len(parts) == 1 else rules.join(key, parts, self.reductions.get(key))
            for key, parts in self.joinable().items()
        }
        for key, (method, form) in self._held_updates.items():
            given: dict[Any, Any] = {
                each.detail: value for each, value in joined.items() if each._replace(detail=None) == key
            }
            (args, kwargs), metric = tree.replace(form, given), self._metrics[key.name]
            self._step_values[key] = (metric if method == "forward" else metric.update)(*args, **kwargs)
        for key, batch_metric in self._batch_metrics.items():
            self._step_values[key] = self._metrics.step_value(key.name, batch_metric)
        for key in self.parts.keys() - joined.keys():
            value = self.parts[key][0].value
            joined[key] = value.get() if isinstance(value, _Final) else value
        for key, log in self._log_calls.items():
            batch_size = joined.get(key._replace(detail="batch_size"))
            log(joined[key], **({} if batch_size is None else {"batch_size": batch_size}))
        for name in {key.name for key in joined if key.kind == "appended"}:
            entry: dict[Any, Any] = {key: value for key, value in joined.items() if key[:2] == ("appended", name)}
            if self._appends is not None:
                self._appends.join(name, {key.detail: value for key, value in entry.items()})
        if self._output is None:
            return None
        returned: dict[Any, Any] = {key.detail: value for key, value in joined.items() if key.kind == "returned"}
        return tree.replace(self._output, returned)

    def _note_update(self, key: Key, given: dict[tree.Path, Any]) -> None:
        """Of one that is too large to hold back."""
        self._fed.add(key)
        if not metrics.adds_up(self._metrics[key.name]):
            self._doubt = self._doubt or f"updates of {key} are not known to add up"
        first = next(iter(given.values()))
        if isinstance(first, Tensor) and first.is_floating_point():
            lowest, highest = first.detach().aminmax()
            self._in_unit_range.setdefault(key, []).append((lowest >= 0) & (highest <= 1))

    def _next_key(self, kind: Literal["logged", "metric"], name: str) -> Key:
        self._calls[kind, name] += 1
        return Key(kind, name, self._calls[kind, name] - 1)

    def _hold(self, key: Key, value: Any) -> None:
        if key.kind != "metric" and id(value) in self._metric_results:
            value = self._metric_results[id(value)][1]
        elif isinstance(value, Tensor):
            # The step may go on to change a logged value in place, as in `loss += penalty`.
            value = value.detach() if key.kind in ("returned", "appended") else value.detach().clone()
            value = value.reshape(()) if key.kind == "logged" and value.numel() == 1 else value
        elif isinstance(value, list):
            value = [item.detach() if isinstance(item, Tensor) else item for item in value]
        self._values[key] = value

    def _step_value(self, key: Key, path: tree.Path) -> Any:
        return tree.get(self._step_values[key], path)


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (count,)
