"""From a file's bytes to text with `\\n` line ends."""

import codecs
from pathlib import Path

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.finetune.records import Place

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
RESAVE = "Save the file as UTF-8 text, or name its encoding, for example `--data.encoding cp1252`"


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode a file by its byte-order mark, else by `encoding`, else as Unicode. Code pages are never guessed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MisconfigurationException(
            f"Cannot read {path}: {error.strerror}. Set `--data.path` to a text or JSON Lines file."
        ) from None
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    encoding = marked or encoding or _unmarked_encoding(data)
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


def _unmarked_encoding(data: bytes) -> str:
    """Tell UTF-16 and UTF-32 from UTF-8 by where the first character, if it is a Latin one, has zero bytes."""
    zeros = "".join("0" if byte == 0 else "x" for byte in data[:4])
    return {"x000": "utf-32-le", "000x": "utf-32-be", "x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8")


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
