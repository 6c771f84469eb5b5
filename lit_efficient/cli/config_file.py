"""Read a config file as people really save it, or say which line is wrong."""

import json
import re
from collections.abc import Iterator

import yaml

from lit_efficient.core.errors import SettingsError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Commenting out every line under one of these leaves a null where a mapping or a list belongs.
_OPTIONAL_SECTIONS = {"trainer", "model", "init_args", "dict_kwargs"}


def clean_yaml(content: bytes) -> str | None:
    """Return the settings in a config file's ``content`` as plain YAML, or ``None`` if it has none."""
    if len(content) > MAX_BYTES:
        raise SettingsError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB.")
    text = _decode(content)
    _check_spaces(text)
    try:
        _check_depth(text)
        documents = [node for node in yaml.compose_all(text, _Loader) if not _is_null(node)]
    except yaml.YAMLError as error:
        raise SettingsError(_describe(error, text)) from None
    if not documents:
        return None
    root, *others = documents
    if others:
        raise SettingsError(f"line {_line(others[0])}: a second YAML document. Give each its own file and --config.")
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError("expected `key: value` lines, such as `model:` and `trainer:`.")
    for mapping in _mappings(root, seen=set()):
        _check_keys(mapping)
        mapping.value = [(key, value) for key, value in mapping.value if not _is_empty_section(key, value)]
    return yaml.serialize(root) if root.value else None


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SettingsError(
            f"line {line}: not {encoding.upper().removesuffix('-SIG')} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise SettingsError("not UTF-8 text. Save the file as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def _check_spaces(text: str) -> None:
    """Text pasted from a web page has no-break spaces, which YAML takes for part of a key."""
    if found := re.search(r"^ *(?:- *)?(?:(?:[^#'\"\n]*[{,] *)?[\w+.]+:)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        raise SettingsError(f"line {line}: a no-break space (U+00A0). Replace it with a plain space.")


def _check_depth(text: str) -> None:
    """Count on the event stream, because building the tree recurses."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise SettingsError(f"line {_line(event)}: nested deeper than the limit of {MAX_DEPTH} levels.")


def _describe(error: yaml.YAMLError, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"not valid YAML: {str(error).splitlines()[0]}."
    number = error.problem_mark.line
    if re.match(r" *\t", line := [*text.split("\n"), ""][number]):
        return f"line {number + 1}: indented with a tab. YAML allows only spaces."
    if line.startswith("```"):
        return f"line {number + 1}: a Markdown fence. Keep only the lines between the two fences."
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"line {number + 1}: not valid YAML: {error.problem}{context}."


def _mappings(node: yaml.Node, seen: set[int]) -> Iterator[yaml.MappingNode]:
    if isinstance(node, yaml.ScalarNode) or id(node) in seen:
        return
    seen.add(id(node))  # Aliases share nodes, and may loop.
    is_mapping = isinstance(node, yaml.MappingNode)
    for child in node.value:
        yield from _mappings(child[1] if is_mapping else child, seen)
    if isinstance(node, yaml.MappingNode):
        yield node


def _check_keys(mapping: yaml.MappingNode) -> None:
    """YAML parsers silently keep only the last of two equal keys."""
    first_lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise SettingsError(f"line {_line(key)}: a key must be a plain name.")
        if key.value in first_lines and key.value != "<<":
            raise SettingsError(
                f"line {_line(key)}: the key {key.value!r} is already set on line {first_lines[key.value]}."
            )
        first_lines[key.value] = _line(key)


def _is_empty_section(key: yaml.Node, value: yaml.Node) -> bool:
    return _is_null(value) and not value.value and (key.value in _OPTIONAL_SECTIONS or key.value.endswith("+"))


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _line(part: yaml.Node | yaml.Event) -> int:
    return part.start_mark.line + 1 if part.start_mark else 0
