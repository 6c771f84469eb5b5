"""The command's parsers: Lightning's, with forgiving config files and short errors, and one for our own options."""

import argparse
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import jsonargparse
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lit_efficient.cli.config_file import MAX_BYTES, clean_yaml
from lit_efficient.core.errors import SettingsError, suggestion

_UNKNOWN_KEY = re.compile(
    r"(?:Group '(?P<group>.+?)' does not accept option|Option|Key) '(?P<key>.+?)'(?: is not (?:accepted|expected))?$"
    r"|[uU]nrecognized arguments: --(?P<flag>[^=\s]+)"
)
# Of the many lines that jsonargparse writes for a union, the first match in this order is the cause.
_CAUSES = [
    r"unknown key .*",
    r"the following arguments are required: .*",
    r"(?:Import path|Multiple subclasses|Expected an instantiatable) .*",
]
_MAX_CAUSE_LENGTH = 400


class OptionParser(argparse.ArgumentParser):
    """Parses the options of a subcommand of our own. A mistake raises ``SettingsError``, with ``example`` to follow."""

    def __init__(self, example: str, **options: Any) -> None:
        super().__init__(**options)
        self._example = example

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. For example: {self.prog} {self._example}")


class Parser(LightningArgumentParser):
    """jsonargparse also parses each ``init_args`` with this class, so a nested typo gets its nearest name too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "exit_on_error": False, "allow_abbrev": False})
        self._open_files: list[str] = []

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        location = jsonargparse.Path(path, mode="fsr")
        try:
            if location.absolute in self._open_files:
                raise SettingsError("the file includes itself through `config:`.")
            text = clean_yaml(_read(location))
        except (SettingsError, OSError) as error:
            raise SettingsError(f"{path}: {error}") from None
        if text is None:
            return Namespace()
        self._open_files.append(location.absolute)
        try:
            with location.relative_path_context():
                settings = self.parse_string(text, str(path), *args, **kwargs)
            self.validate(settings, skip_required=True)  # Now, while an unknown key can be tied to its file.
        except (argparse.ArgumentError, KeyError) as error:
            raise SettingsError(f"{path}: {shorten(self._with_suggestion(str(error)))}") from None
        finally:
            self._open_files.pop()
        return settings

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        super().error(self._with_suggestion(message), ex)

    def _with_suggestion(self, message: str) -> str:
        found = _UNKNOWN_KEY.match(message)
        if not found:
            return message
        key = found["flag"] or ".".join(filter(None, [found["group"], found["key"]]))
        if key == "class_path":  # With other keys beside it, jsonargparse takes it for an argument.
            return "unknown key beside 'class_path'. A class's arguments go under `init_args:`."
        known = [*self.get_defaults().keys(branches=True), "class_path", "init_args"]
        # Name the first part that is wrong: `trainr`, not `trainr.max_epochs`.
        parts = key.split(".")
        depth = next((n for n in range(len(parts)) if ".".join(parts[: n + 1]) not in known), len(parts) - 1)
        prefix = "".join(f"{part}." for part in parts[:depth])
        siblings = [name.removeprefix(prefix) for name in known if name.rpartition(".")[0] == prefix[:-1]]
        misplaced = [name for name in known if name.rpartition(".")[2] == parts[depth] and name != key]
        advice = suggestion(misplaced[0], misplaced) if misplaced else suggestion(parts[depth], siblings)
        return f"unknown key {prefix + parts[depth]!r}.{advice}"


def _read(location: jsonargparse.Path) -> bytes:
    if str(location) == "-":
        return _piped(sys.stdin.buffer)
    with location.open("rb") as file:
        return file.read(MAX_BYTES + 1)


@cache
def _piped(stream: BinaryIO) -> bytes:
    """Kept, since the arguments are parsed again if they turn out to need the other Lightning package."""
    return stream.read(MAX_BYTES + 1)


def nearest_file(path: str) -> str:
    """Return a suggestion of the file, in the same folder, whose name is nearest to the missing ``path``."""
    missing = Path(path)
    return suggestion(missing.name, [file.name for file in missing.parent.glob("*") if file.is_file()])


def shorten(message: str) -> str:
    """Reduce jsonargparse's tree of errors to the key and the cause."""
    if missing := re.match(r'Parser key "config": File does not exist: \'(.*)\'', message):
        return f"the config file {missing[1]} does not exist.{nearest_file(missing[1])}"
    lines = _lines_with_keys(message)
    if not lines:
        return message
    for cause in _CAUSES:
        for key, line in lines:
            if re.match(cause, line):
                return _located(key, line)
    key = max((key for key, _ in lines), key=lambda key: key.count(".") + bool(key))
    own = [line for line_key, line in lines if line_key == key]
    if unknown := next((line for line in own if line.startswith("unknown class")), None):
        return _located(key, unknown)
    types = next((line.removeprefix("Subtypes: ") for line in own if line.startswith("Subtypes: ")), None)
    value = next((line.removeprefix("Given value: ") for line in own if line.startswith("Given value: ")), None)
    if types and value is not None:
        nearest = suggestion(value, re.findall(r"(?<!class )'([\w-]+)'", types))
        choices = re.sub(r"Literal\[(.*?)\]", r"\1", types)
        return _located(key, f"Expected one of {choices}. Got value: {value}{nearest and '.'}{nearest}")
    return _located(key, next((line for line in own if not line.startswith("Problem with given class_path")), own[0]))


def _lines_with_keys(message: str) -> list[tuple[str, str]]:
    """Pair each line with the dotted key that the lines above it, less indented, name."""
    open_keys: list[tuple[int, str]] = []
    lines = []
    for raw in message.split("\n"):
        line = raw.lstrip(" -")
        indent = len(raw) - len(line)
        open_keys = [(level, key) for level, key in open_keys if level < indent]
        if heading := re.match(r'Parser key "(.+?)"[^:]*: ?', line):
            open_keys.append((indent, heading[1]))
            line = line[heading.end() :]
        if line:
            lines.append((".".join(key for _, key in open_keys), line))
    return lines


def _located(key: str, cause: str) -> str:
    cause = re.sub(r"<class '(?:[\w.]+\.)?(\w+)'>", r"\1", cause).replace("NoneType", "null").replace("typing.", "")
    cause = cause.replace("Expected a int", "Expected an int")
    if len(cause) > _MAX_CAUSE_LENGTH:
        cause = f"{cause[:_MAX_CAUSE_LENGTH]}..."
    return f"{key}: {cause}" if key else cause
