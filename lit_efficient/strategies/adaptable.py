"""A strategy is made before the Trainer, and so learns only later which of Lightning's strategies it has to be."""

from contextlib import suppress
from typing import Any, ClassVar, Self

import pytorch_lightning
from lightning.pytorch.strategies import Strategy, StrategyRegistry

from lit_efficient.compat import packages, private


class Adaptable:
    """Comes before a ``Strategy`` among the bases."""

    _first_base: ClassVar[type[Strategy]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return _blank(packages.as_written(cls), cls._first_base)

    def _base(self) -> type[Strategy]:
        """The strategy to build on, once the Trainer has set the devices."""
        return self._first_base

    def set_world_ranks(self) -> None:
        """The Trainer calls this when it has set all else."""
        base = packages.twin(self._base(), like=self.accelerator)  # type: ignore[attr-defined]
        if base not in type(self).__mro__:
            settings = private.settings_of_strategy(self)
            self.__class__ = packages.rebased(packages.as_written(type(self)), base)
            base.__init__(self)  # type: ignore[arg-type]
            for name, value in settings.items():
                with suppress(AttributeError):  # DDP works its ranks out
                    setattr(self, name, value)
        if hasattr(base, "set_world_ranks"):
            super().set_world_ranks()  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (packages.as_written(type(self)), type(self).__base__), self.__getstate__()


def _blank(kind: type, base: type) -> Any:
    return object.__new__(packages.rebased(kind, base))


def register(kind: type[Strategy], name: str, description: str) -> None:
    """Have both packages take the class and its name."""
    packages.standalone(Strategy).register(kind)
    kind.__abstractmethods__ = frozenset()  # each instance gets them from its base, which a config's parser cannot know
    for base in packages.both(kind._first_base):  # type: ignore[attr-defined]
        _blank(kind, base)  # a config's short name is looked for among the subclasses
    for registry in (StrategyRegistry, pytorch_lightning.strategies.StrategyRegistry):
        registry.register(name, kind, description=description, override=True)
