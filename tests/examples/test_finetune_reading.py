import json
import unicodedata
from pathlib import Path

import pytest
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.finetune.reading import read_examples
from examples.finetune.records import Chat, Completion, Text

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RECORDS = [{"text": "Café\u2028au\x85lait"}, {"prompt": "2+2=", "completion": "4"}, {"messages": MESSAGES}]
EXAMPLES = [Text("Café\u2028au\x85lait", None), Completion("2+2=", "4", None), Chat(MESSAGES, None)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PARAGRAPHS = "A café,\n  indented.\n\nSecond\u2028one.\n"

WAYS_TO_SAVE = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-without-bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank-lines": lambda text: ("\n \n" + text + "\n\n").encode(),
    "trailing-spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "no-final-newline": lambda text: text.rstrip().encode(),
    "decomposed-accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content: str | bytes, name: str = "data.jsonl", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_the_way_a_file_is_saved_does_not_matter(read, save):
    assert read(save(LINES)) == EXAMPLES
    assert read(save(PARAGRAPHS), "data.txt") == [Text("A café,\n  indented.", None), Text("Second\u2028one.", None)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        LINES.replace("}\n", "},\n"),
        LINES.replace("\n{", "\n\ufeff{"),
        LINES.replace('"text"', '"Text"').replace('"role"', '"ROLE "').replace('"user"', '"User"'),
        LINES.replace('{"prompt"', '{"text": null, "prompt"'),
    ],
    ids=["array", "indented-array", "indented", "commas", "joined-files", "letter-case", "nulls"],
)
def test_the_layout_of_json_does_not_matter(read, content):
    assert read(content) == EXAMPLES


@pytest.mark.parametrize("name", ["DATA.JSONL", "data.json", "data.jsonl.txt", "data"])
def test_json_is_recognized_under_other_names(read, name):
    assert read(LINES, name) == EXAMPLES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut off', "not valid JSON.*Close every"),
        ('{"text": "a",}', "not valid JSON.*trailing commas"),
        ("# a comment", "found '# a comment'.*Remove comments"),
        ('[{"text": "a"}', "never closed"),
        ('{"question": "a"}', 'keys are "question".*exactly one of'),
        ('{"prompt": "a"}', 'keys are "prompt"'),
        ('{"text": "a", "prompt": "b", "completion": "c"}', "exactly one of"),
        ('{"text": "a", "Text": "b"}', '"text" appears twice'),
        ('{"text": " "}', '"text" is empty'),
        ('{"prompt": "a", "completion": 4}', '"completion" is 4, not a string'),
        (r'{"text": "\ud83d"}', "half of a character"),
        (r'{"text": "a\u0000"}', "not text"),
        ('{"messages": "a"}', "not a list"),
        ('{"messages": [{"from": "human"}]}', 'message 1 lacks "role"'),
        ('{"messages": [{"role": "bot", "content": "a"}]}', '"bot".*system, user, assistant'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
    ],
)
def test_a_bad_example_is_named_with_its_line(read, line, message):
    with pytest.raises(MisconfigurationException, match=rf"data\.jsonl, line 5: .*{message}"):
        read(f"{LINES}\n{line}\n".replace("\n", "\r\n"))


def test_a_code_page_is_asked_for_and_not_guessed(read):
    content = "Plain\n\nCafé\n".encode("cp1252")
    with pytest.raises(MisconfigurationException, match=r"line 3: the byte 0xe9.*--data\.encoding"):
        read(content, "data.txt")
    assert read(content, "data.txt", encoding="cp1252")[1].text == "Café"
    with pytest.raises(MisconfigurationException, match="Unknown encoding 'ansii'"):
        read(content, "data.txt", encoding="ansii")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.txt", b"\n \n", "has no examples"),
        ("data.json", b"[]", "has no examples"),
        ("data.csv", b"prompt,completion\na,b\n", r"\.csv files are not supported"),
        ("data.txt", b"PK\x03\x04\0\0", "zero byte"),
    ],
)
def test_an_unusable_file_is_refused(read, name, content, message):
    with pytest.raises(MisconfigurationException, match=message):
        read(content, name)


@pytest.mark.parametrize("path", ["missing.jsonl", "."])
def test_a_path_that_is_no_file_is_refused(path):
    with pytest.raises(MisconfigurationException, match=r"Cannot read .*--data\.path"):
        read_examples(Path(path))


def test_unused_keys_are_reported(read):
    with pytest.warns(UserWarning, match="not used in training: id, system"):
        read('{"id": 1, "system": "Be brief.", "prompt": "a", "completion": "b"}')
