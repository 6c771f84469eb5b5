"""From a text or JSON Lines file to its examples."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.finetune.decoding import read_text
from examples.finetune.records import FORMS, Example, JsonObject, Place, Text, normalized, to_example

JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def read_examples(path: Path, encoding: str | None = None) -> list[Example]:
    """Return every example in the file, or raise a `MisconfigurationException` that names the line and the fix."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix and suffix not in JSON_SUFFIXES + TEXT_SUFFIXES:
        raise MisconfigurationException(
            f"{path}: {suffix} files are not supported. Save it as plain text (.txt) or as JSON Lines (.jsonl)."
        )
    text = read_text(path, encoding)
    # Editors like to append .txt, so the content has a say too.
    is_json = suffix in JSON_SUFFIXES or STARTS_LIKE_JSON.match(text)
    examples = _json_examples(text, path) if is_json else list(_paragraphs(text, path))
    if not examples:
        raise MisconfigurationException(f"{path} has no examples. Fill it with text, or with lines of {FORMS}.")
    return examples


def _paragraphs(text: str, path: Path) -> Iterator[Example]:
    # `splitlines` would also break at U+2028 and form feeds, and then count lines unlike an editor.
    numbered_lines = enumerate((line.rstrip() for line in text.split("\n")), start=1)
    for has_text, group in itertools.groupby(numbered_lines, key=lambda numbered: bool(numbered[1])):
        if has_text:
            numbers, lines = zip(*group, strict=True)
            yield Text(normalized("\n".join(lines)), Place(path, numbers[0]))


def _json_examples(text: str, path: Path) -> list[Example]:
    unused_keys: set[str] = set()
    examples = [to_example(record, place, unused_keys) for record, place in _json_records(text, path)]
    if unused_keys:
        rank_zero_warn(f"{path}: these keys are not used in training: {', '.join(sorted(unused_keys))}.")
    return examples


def _json_records(text: str, path: Path) -> Iterator[tuple[JsonObject, Place]]:
    """Yield one JSON object after another, whether they are on one line each, indented, or the items of an array."""
    decoder = json.JSONDecoder(object_pairs_hook=JsonObject, strict=False)  # a typed tab in a string is just a tab
    open_array: Place | None = None
    start, end, line = 0, 0, 1
    while (next_start := BETWEEN_RECORDS.match(text, end).end()) < len(text):
        line += text.count("\n", start, next_start)
        start, place = next_start, Place(path, line)
        if text[start] == ("]" if open_array else "["):
            open_array, end = None if open_array else place, start + 1
            continue
        if text[start] != "{":
            found = text[start : start + 30].partition("\n")[0]
            raise place.error(
                f"expected a JSON object but found {found!r}",
                f"Remove comments and other text, and write each example as {FORMS}",
            )
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise place.error(
                f"this example is not valid JSON ({reason})",
                "Close every bracket, use straight double quotes, and remove comments and trailing commas",
            ) from None
        yield record, place
    if open_array:
        raise open_array.error("this array is never closed", "Check that the file is complete, and end it with ]")
