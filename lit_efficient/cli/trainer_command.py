"""``fit``, ``validate``, ``test`` and ``predict``: LightningCLI, with the user's settings winning throughout."""

import traceback
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from pkgutil import resolve_name
from typing import Any, Self

import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_efficient.cli import checkpoint
from lit_efficient.cli.classes import OtherPackageError
from lit_efficient.cli.internals import building_classes, parse_unchecked, resolving_classes
from lit_efficient.cli.parser import Parser, shorten
from lit_efficient.cli.resume import KeepChangedSettings
from lit_efficient.compat import packages
from lit_efficient.core.errors import SettingsError, suggestion
from lit_efficient.core.saving import free_name
from lit_efficient.core.technique import Technique, callbacks_of
from lit_efficient.techniques.lora import frozen

_COMMAND = ("lit_efficient.cli.", *(f"{name}." for name in packages.NAMES))
_FRAMEWORKS = (*_COMMAND, "jsonargparse.", "lightning_utilities.", "torch.", "contextlib.")
_REJECTIONS: tuple[type[Exception], ...] = (
    *packages.both(MisconfigurationException),
    ValueError,
    TypeError,
    ImportError,
)
_MAX_SEED = 2**32 - 1
_RESUMED_SECTIONS = ("model", "optimizer", "lr_scheduler")


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    TrainerCommand.build(program, subcommand, arguments).run()


class TrainerCommand(LightningCLI):
    """Builds the model, data and Trainer for one subcommand.

    With ``run=False`` LightningCLI builds one parser in place of four, and leaves the checkpoint to us.
    """

    def __init__(self, program: str, method: str, arguments: list[str]) -> None:
        self.method = method
        self.checkpoint_path: str | None = None
        self.changed_settings: dict[str, Any] = {}
        super().__init__(
            args=arguments,
            run=False,
            parser_class=packages.in_package_of(self, Parser),
            parser_kwargs={"prog": f"{program} {method}"},
            save_config_callback=packages.in_package_of(self, SaveConfigBesideOthers),
        )

    @classmethod
    def build(cls, *arguments: Any) -> Self:
        """Build the command on whichever of Lightning's two packages the config's classes use."""
        with suppress(OtherPackageError):
            return cls(*arguments)
        return packages.in_standalone(cls)(*arguments)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.method_arguments = parser.add_method_arguments(
            packages.twin(Trainer, self), self.method, skip={*self.subcommands()[self.method]}
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        printing = [argument for argument in args if argument.partition("=")[0] == "--print_config"]
        try:
            with resolving_classes(standalone=packages.is_standalone(self)):
                given = parse_unchecked(parser, [each for each in args if each not in printing], defaults=False)
                if not isinstance(given.get("trainer", Namespace()), Namespace):
                    raise SettingsError("trainer: expected `key: value` settings, such as `max_epochs: 3`.")
                self._fill_from_checkpoint(given)
                complete = parse_unchecked(parser, [], namespace=given)
                if isinstance(complete["trainer.callbacks"], list):
                    complete["trainer.callbacks"] = _without_duplicates(complete["trainer.callbacks"])
                self.config = parser.parse_args(printing, namespace=complete)
        except ArgumentError as error:
            raise SettingsError(shorten(str(error))) from None
        if not 0 <= (self.config["seed_everything"] or 0) <= _MAX_SEED:
            raise SettingsError(f"seed_everything: must be from 0 to {_MAX_SEED}, or true, or false.")

    def _fill_from_checkpoint(self, given: Namespace) -> None:
        with _blaming_settings("trainer"), building_classes():
            self.checkpoint_path = checkpoint.locate(given, self.method, packages.twin(Trainer, self))
        if self.checkpoint_path is None:
            return
        remembered = checkpoint.read_settings(self.checkpoint_path, self.method)
        for name in _RESUMED_SECTIONS:
            if isinstance(given.get(name), Namespace):
                self.changed_settings |= checkpoint.fill_in(given[name], remembered.get(name, {}))

    def before_instantiate_classes(self) -> None:
        if self.config.get("lr_scheduler") and not self.config.get("optimizer"):
            raise SettingsError(
                "lr_scheduler: needs a top-level `optimizer:` too. Add one, or build the scheduler in the module's "
                "configure_optimizers."
            )
        strategy, known = self.config["trainer.strategy"], ["auto", *StrategyRegistry.available_strategies()]
        if isinstance(strategy, str) and strategy not in known and (nearest := suggestion(strategy, known)):
            raise SettingsError(f"trainer.strategy: unknown strategy {strategy!r}.{nearest}")

    def instantiate_classes(self) -> None:
        # LightningCLI builds these two itself, so their errors come without a class's path.
        section = "optimizer or lr_scheduler" if self.config.get("lr_scheduler") else "optimizer"
        with _blaming_settings(section), building_classes():
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        with _blaming_settings("trainer"):
            trainer = super().instantiate_trainer(**kwargs)
        if self.method == "fit":
            # First, to see the optimizers before another callback edits them.
            guard = KeepChangedSettings(self._settings_to_remember(), self.changed_settings)
            callbacks_of(trainer).insert(0, guard)
        return trainer

    def _settings_to_remember(self) -> dict[str, dict[str, Any]]:
        """Return the numeric arguments. Text that the module keeps out of its hyperparameters may be a secret."""
        config = yaml.safe_load(self.parser.dump(self.config))
        return {
            name: {key: value for key, value in config[name].get("init_args", {}).items() if _is_numeric(value)}
            for name in _RESUMED_SECTIONS
            if isinstance(config.get(name), dict)
        }

    def run(self) -> None:
        arguments = {name: self.config_init[name] for name in self.method_arguments}
        arguments |= {"ckpt_path": self.checkpoint_path, "weights_only": True}
        try:
            getattr(self.trainer, self.method)(self.model, datamodule=self.datamodule, **arguments)
        except ValueError as error:
            if _raised_within(_COMMAND, error):  # Such as a val_check_interval too long.
                raise SettingsError(str(error).strip()) from None
            raise
        except RuntimeError as error:
            if (
                self.checkpoint_path
                and str(error).startswith("Error(s) in loading state_dict")
                and _raised_within(_FRAMEWORKS, error)
            ):
                if frozen.is_refusal(error):
                    raise SettingsError(f"{self.checkpoint_path}: {frozen.NOTICE}") from None
                first_misfit = str(error).splitlines()[1].strip()[:300]
                raise SettingsError(f"{self.checkpoint_path} does not fit this model: {first_misfit}") from None
            raise


class SaveConfigBesideOthers(SaveConfigCallback):
    """Take the next free name where Lightning would stop: without a logger, ``config.yaml`` may be the user's own."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.already_saved:
            self.config_filename = free_name(str(trainer.log_dir), "config", ".yaml")
        super().setup(trainer, pl_module, stage)


def _without_duplicates(callbacks: list[Any]) -> list[Any]:
    """Keep the last entry of each of our techniques, and the first of any entries that are equal."""
    kept: list[Any] = []
    for entry in callbacks:
        if technique := _technique_class(entry):
            kept = [earlier for earlier in kept if _technique_class(earlier) is not technique]
        if entry not in kept:
            kept.append(entry)
    return kept


def _technique_class(entry: Any) -> type | None:
    found = resolve_name(entry["class_path"]) if isinstance(entry, Namespace) else None
    return found if isinstance(found, type) and issubclass(found, Technique) else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return isinstance(value, Real) and not isinstance(value, bool)


@contextmanager
def _blaming_settings(section: str) -> Iterator[None]:
    """Treat an argument that a framework's constructor rejects as a mistake in the settings."""
    try:
        yield
    except _REJECTIONS as error:
        class_path = getattr(error, "__notes__", [None])[-1]
        if isinstance(error, SettingsError) and not class_path:
            raise
        if packages.is_a(error, MisconfigurationException) or _raised_within(_FRAMEWORKS, error):
            raise SettingsError(f"{class_path or section}: {error}") from None
        raise


def _raised_within(packages: tuple[str, ...], error: Exception) -> bool:
    """Return whether the traceback has only code of ``packages``, and so none of the user's."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return all(f"{module}.".startswith(packages) for module in modules)
