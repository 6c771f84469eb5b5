"""From a file's bytes to text with `\\n` line ends."""

import json
from pathlib import Path

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.finetune.records import Place

RESAVE = "Save the file as UTF-8 text, or name its encoding, for example `--data.encoding cp1252`"


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode a file by `encoding`, or else as Unicode in any of its forms. Code pages are never guessed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MisconfigurationException(
            f"Cannot read {path}: {error.strerror}. Set `--data.path` to a text or JSON Lines file."
        ) from None
    encoding = encoding or json.detect_encoding(data)
    try:
        text = _with_plain_line_ends(data.decode(encoding))
    except LookupError:
        raise MisconfigurationException(f"Unknown encoding {encoding!r}. Use a name such as `cp1252`.") from None
    except UnicodeDecodeError as error:
        before = _with_plain_line_ends(data[: error.start].decode(encoding, errors="replace"))
        cause = f"the byte 0x{data[error.start]:02x} is not valid {encoding}"
        raise Place(path, before.count("\n") + 1).error(cause, RESAVE) from None
    if "\0" in text:
        raise Place(path, text.count("\n", 0, text.index("\0")) + 1).error("a zero byte is not text", RESAVE)
    # Joined files have a mark at the start of each part, and DOS tools end a file with Ctrl-Z.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
