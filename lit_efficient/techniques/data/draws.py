"""Counts what loading takes from the global random generators, so that the main process can skip as much.

A shuffle draws from the same generators as augmentations do. Moving those into workers would change the order of every
later epoch, unless the main process's generators move on just as far. All three are Mersenne Twisters.
"""

import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Draws = dict[str, int | None]
"""The 32-bit words taken from each generator that was used; ``None`` where they cannot be counted."""

_WORDS = 624
_CHUNKS = (2**12, 2**16, *[2**20] * 32)
_SIGNATURE = 4
# torch's state: seed, words left, seeded, position, the words as 64 bits each, and the spare halves of normal pairs.
_TORCH_STATE = struct.Struct(f"<QiiQ{8 * _WORDS}s24xi4x4x?3x")


@dataclass(frozen=True)
class _State:
    key: bytes
    position: int
    spares: tuple[bool, ...]
    """Normal numbers are made in pairs, and one may be waiting."""

    def twister(self) -> np.random.MT19937:
        twister = np.random.MT19937(0)
        key = np.frombuffer(self.key, np.uint32)
        twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": self.position}}
        return twister


def _torch_state() -> _State:
    _, left, _, _, words, *spares = _TORCH_STATE.unpack(torch.get_rng_state().numpy().tobytes())
    key = np.frombuffer(words, np.uint64).astype(np.uint32)
    return _State(key.tobytes(), _WORDS + 1 - left, tuple(map(bool, spares)))


def _numpy_state() -> _State:
    state: Any = np.random.get_state()
    return _State(state[1].tobytes(), state[2], (bool(state[3]),))


def _python_state() -> _State:
    _, words, spare = random.getstate()
    return _State(struct.pack(f"{_WORDS}I", *words[:-1]), words[-1], (spare is not None,))


_GENERATORS: dict[str, tuple[Callable[[], _State], Callable[[int], Any]]] = {
    "torch": (_torch_state, lambda words: torch.empty(words, dtype=torch.int32, device="cpu").random_()),
    "numpy": (_numpy_state, lambda words: np.random.bytes(4 * words)),
    "random": (_python_state, lambda words: random.getrandbits(32 * words)),
}
NAMES = frozenset(_GENERATORS)


@contextmanager
def counted(uncountable: frozenset[str] = frozenset()) -> Iterator[Draws]:
    """The dictionary is filled when the block ends. Draws from the generators in ``uncountable`` are only noticed."""
    draws: Draws = {}
    before = {name: read() for name, (read, _) in _GENERATORS.items()}
    yield draws
    for name, (read, _) in _GENERATORS.items():
        if (after := read()) != before[name]:
            draws[name] = None if name in uncountable else _words_between(before[name], after)


def skip(draws: Draws) -> None:
    """Move this process's generators on as if it had made ``draws``."""
    for name, words in draws.items():
        for done in range(0, words or 0, _CHUNKS[-1]):
            _GENERATORS[name][1](min(_CHUNKS[-1], (words or 0) - done))


def seed_all(seed: int) -> None:
    torch_seed, numpy_seed, python_seed = map(int, np.random.SeedSequence(seed).generate_state(3))
    torch.default_generator.manual_seed(torch_seed)
    np.random.seed(numpy_seed)
    random.seed(python_seed)


def _words_between(before: _State, after: _State) -> int | None:
    """Looks for what ``after`` would give next in what ``before`` gives. It is not there if someone set a seed."""
    if before.spares != after.spares:
        return None
    signature, twister = after.twister().random_raw(_SIGNATURE), before.twister()
    passed, words = 0, twister.random_raw(_SIGNATURE)
    for chunk in _CHUNKS:
        words = np.concatenate([words[-_SIGNATURE:], twister.random_raw(chunk)])
        for start in np.flatnonzero(words[:chunk] == signature[0]):
            if np.array_equal(words[start : start + _SIGNATURE], signature):
                return passed + int(start)
        passed += chunk
    return None
