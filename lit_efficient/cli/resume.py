"""Keep a restored optimizer from silently undoing a changed learning rate or weight decay."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_efficient.compat.bases import Callback
from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.optim.resuming import converted

CHECKPOINT_KEY = "lit_efficient_cli"
FORMAT_VERSION = 1

# These choose an implementation or name the parameters; they do not change the update.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}
_MOMENTA = {"momentum", "betas", "base_momentum", "max_momentum"}


def is_plain(value: Any) -> bool:
    """Return whether ``value`` is made of numbers, text and containers only."""
    if isinstance(value, dict):
        return all(is_plain(key) and is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | Real)


def plain(value: Any) -> Any:
    """Copy a value that :func:`is_plain` into built-in types, since ``weights_only`` refuses numpy's."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, str) else value


def stored_record(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the command stored in ``checkpoint``: nothing, if another program saved it."""
    record = checkpoint.get(CHECKPOINT_KEY, {})
    if record and record.get("version") != FORMAT_VERSION:
        raise SettingsError("ckpt_path: a newer lit_efficient saved this checkpoint. Upgrade lit-efficient to load it.")
    return record


class KeepChangedSettings(Callback):
    """Compare the optimizers as configured now with how the checkpoint's run configured them.

    The saved state alone cannot tell a changed setting from the work of a scheduler or of the module itself, so each
    checkpoint also records the optimizers as they were before the first step.

    Args:
        settings: The arguments to remember, by section of the config.
        changed: The arguments that this run gives another value than the checkpoint remembers.
    """

    def __init__(self, settings: dict[str, dict[str, Any]], changed: dict[str, Any]) -> None:
        self._settings = settings
        self._changed = changed
        self._configured: dict[str, Any] = {}
        self._resumed: dict[str, Any] | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._resumed = stored_record(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._configured = _describe(trainer)  # Lightning restores the optimizers after this hook.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed:
            self._check_schedulers(self._resumed["schedulers"])
            self._apply_changes(trainer, self._resumed["optimizers"])
        elif self._resumed is not None and (self._changed or "optimizer" in self._settings):
            self._apply_changes(trainer, self._guess_configured(trainer))
        self._resumed = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        record = {"version": FORMAT_VERSION, "settings": self._settings, **self._configured}
        if self._resumed is not None:  # Saved before the changes were applied, so the old record still holds.
            record = self._resumed
        if "optimizers" in record:
            checkpoint[CHECKPOINT_KEY] = record

    def _guess_configured(self, trainer: Trainer) -> list[dict[str, Any]]:
        """Without a record, take the restored values for the configured ones, save those that a scheduler moves."""
        restored = _describe(trainer)["optimizers"]
        for index, (old, new) in enumerate(zip(restored, self._configured["optimizers"], strict=False)):
            for old_group, new_group in zip(old["groups"], new["groups"], strict=False):
                moved = _scheduled_keys(trainer, index) & {"lr", "momentum", "betas"}
                for key in _differing(old_group, new_group):
                    if key in moved and new_group[key] not in self._changed.values():
                        del old_group[key]
                        if key == "lr":
                            log.warn("The learning rate goes on from the checkpoint's scheduler, not the config.")
        return restored

    def _check_schedulers(self, before: list[dict[str, Any]]) -> None:
        now = self._configured["schedulers"]
        old_names, new_names = ([each["class"] for each in side] or "none" for side in (before, now))
        if old_names != new_names:
            raise _refusal("the schedulers", old_names, new_names, "the checkpoint holds the state of the old ones")
        for old, new in zip(before, now, strict=True):
            for key in _differing(old["state"], new["state"]):
                what = f"{new['class']}'s {key}"
                if self._changed:
                    raise _refusal(what, old["state"][key], new["state"][key], "the checkpoint holds its schedule")
                # Derived from something else, usually the length of the run, which people extend all the time.
                log.warn(f"{what} stays {old['state'][key]} as in the checkpoint, not {new['state'][key]}.")

    def _apply_changes(self, trainer: Trainer, before: list[dict[str, Any]]) -> None:
        for index, (old, new) in enumerate(zip(before, self._configured["optimizers"], strict=False)):
            if old["class"] != new["class"] and trainer.optimizers[index] not in converted:
                raise _refusal("the optimizer", old["class"], new["class"], "the checkpoint holds the old one's state")
            live_groups = trainer.optimizers[index].param_groups
            for old_group, new_group, group in zip(old["groups"], new["groups"], live_groups, strict=False):
                for key in _differing(old_group, new_group):
                    was, value = old_group[key], new_group[key]
                    if key in _scheduled_keys(trainer, index):
                        raise _refusal(key, was, value, "a scheduler restored from the checkpoint owns it")
                    if isinstance(value, bool):
                        raise _refusal(key, was, value, "the optimizer's saved state depends on it")
                    if isinstance(group[key], torch.Tensor):
                        group[key].fill_(value)
                    else:
                        group[key] = tuple(value) if isinstance(value, list) else value
                    log.info(f"Resuming with {key} {value} in place of the checkpoint's {was}.")


def _describe(trainer: Trainer) -> dict[str, list[dict[str, Any]]]:
    optimizers = [
        {"class": type(optimizer).__name__, "groups": [_group_settings(group) for group in optimizer.param_groups]}
        for optimizer in trainer.optimizers
    ]
    schedulers = [
        {"class": type(scheduler).__name__, "state": _plain_items(scheduler.state_dict(), {"base_lrs", "_last_lr"})}
        for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs)
    ]
    return {"optimizers": optimizers, "schedulers": schedulers}


def _group_settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = _plain_items(group, _NOT_SETTINGS)
    if "initial_lr" in settings:  # A warm-up has already scaled "lr", perhaps to zero.
        settings["lr"] = settings.pop("initial_lr")
    return settings


def _plain_items(values: Mapping[str, Any], skip: Collection[str]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in skip}
    kept |= {key: value.item() for key, value in kept.items() if torch.is_tensor(value) and value.numel() == 1}
    return {key: plain(value) for key, value in kept.items() if is_plain(value)}


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in new if key in old and old[key] != new[key]]


def _scheduled_keys(trainer: Trainer, index: int) -> set[str]:
    optimizer = trainer.optimizers[index]
    if not any(config.scheduler.optimizer is optimizer for config in trainer.lr_scheduler_configs):
        return set()
    return _RATES | _MOMENTA if "max_momentum" in optimizer.param_groups[0] else _RATES


def _refusal(what: str, old: Any, new: Any, reason: str) -> SettingsError:
    return SettingsError(
        f"cannot resume with {what} changed from {old} to {new}: {reason}. Set it back, or start a new run without "
        "ckpt_path."
    )
