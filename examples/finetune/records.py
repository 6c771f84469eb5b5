"""The three kinds of training example, and how a JSON object becomes one."""

import json
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}'
EXAMPLE_KEYS = {"text", "prompt", "completion", "messages"}
MESSAGE_KEYS = {"role", "content"}
ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Place:
    """Where in the user's file something starts."""

    path: Path
    line: int

    def error(self, cause: str, fix: str) -> MisconfigurationException:
        return MisconfigurationException(f"{self.path}, line {self.line}: {cause}. {fix}.")


@dataclass(frozen=True)
class Text:
    text: str
    place: Place = field(compare=False, repr=False)


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str
    place: Place = field(compare=False, repr=False)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]
    place: Place = field(compare=False, repr=False)


Example = Text | Completion | Chat


class JsonObject(dict[str, Any]):
    """A JSON object whose keys ignore letter case and surrounding spaces, and that remembers repeated keys."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.repeated: set[str] = set()
        for spelling, value in pairs:
            key = spelling.strip().lower()
            if key in self:
                self.repeated.add(key)
            self[key] = value


def normalized(text: str) -> str:
    """Spell line ends and accents one way, so that the same text gives the same tokens from any system."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def to_example(record: JsonObject, place: Place, unused_keys: set[str]) -> Example:
    """Check one JSON object and return its example. The keys that play no part are added to `unused_keys`."""
    _check_keys(record, EXAMPLE_KEYS, place, unused_keys)
    # Exports from tables fill the keys of the other forms with null.
    keys = {key for key in EXAMPLE_KEYS if record.get(key) is not None}
    if keys == {"text"}:
        return Text(_string(record["text"], '"text"', place), place)
    if keys == {"prompt", "completion"}:
        prompt = _string(record["prompt"], '"prompt"', place, may_be_blank=True)
        return Completion(prompt, _string(record["completion"], '"completion"', place), place)
    if keys == {"messages"}:
        return Chat(_messages(record["messages"], place, unused_keys), place)
    found = [f'"{key}"' + (" (null)" if value is None else "") for key, value in sorted(record.items())]
    raise place.error(f"the example's keys are {', '.join(found) or 'missing'}", f"Give it exactly one of {FORMS}")


def _messages(value: Any, place: Place, unused_keys: set[str]) -> list[dict[str, str]]:
    form = 'Write it as [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]'
    if not isinstance(value, list):
        raise place.error(f'"messages" is {_shown(value)}, not a list', form)
    messages = []
    for number, message in enumerate(value, start=1):
        if not isinstance(message, JsonObject) or not MESSAGE_KEYS.issubset(message):
            raise place.error(f'message {number} lacks "role" or "content"', form)
        _check_keys(message, MESSAGE_KEYS, place, unused_keys)
        role = _string(message["role"], f'"role" of message {number}', place).strip().lower()
        if role not in ROLES:
            raise place.error(f'message {number} has the role "{role}"', f"Use one of: {', '.join(ROLES)}")
        content = _string(message["content"], f'"content" of message {number}', place, may_be_blank=role != "assistant")
        messages.append({"role": role, "content": content})
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise place.error("the chat has no assistant message, so nothing to learn", "Add one, or remove the chat")
    if roles[0] == "assistant":
        raise place.error("the chat starts with the assistant", "Put a system or user message first")
    return messages


def _check_keys(record: JsonObject, used: set[str], place: Place, unused_keys: set[str]) -> None:
    if repeated := record.repeated & used:
        raise place.error(f'the key "{min(repeated)}" appears twice', "Remove one of them")
    unused_keys.update(record.keys() - used)


def _string(value: Any, name: str, place: Place, *, may_be_blank: bool = False) -> str:
    if not isinstance(value, str):
        raise place.error(f"{name} is {_shown(value)}, not a string", "Write it as text in double quotes")
    if not may_be_blank and not value.strip():
        raise place.error(f"{name} is empty", "Fill it in, or remove the example")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = _shown(value[error.start])
        raise place.error(f"{name} holds {half}, which is half of a character", "Complete or delete it") from None
    if "\0" in value:
        raise place.error(f"{name} holds \\u0000, which is not text", "Delete it")
    return normalized(value)


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:37] + "..."
