from pathlib import Path

import pytest
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.finetune.records import Chat, Completion, Place, Text
from examples.finetune.tokenizing import IGNORED, tokenize

PLACE = Place(Path("data.jsonl"), 7)
TURNS = [("system", "Be brief."), ("user", "Tea?"), ("assistant", "Café."), ("user", "Milk?"), ("assistant", "No.")]
CHAT = Chat([{"role": role, "content": content} for role, content in TURNS], PLACE)


def predicted(rows, tokenizer) -> str:
    return tokenizer.decode([label for row in rows for label in row.labels[1:] if label != IGNORED])


@pytest.mark.parametrize("completion", [" Café.", " Café.<end>"])
def test_only_the_completion_and_one_end_token_count(tokenizer, completion):
    rows = tokenize(Completion("Thé?", completion, PLACE), tokenizer, 100)
    assert tokenizer.decode(rows[0].input_ids) == "Thé? Café.<end>"
    assert predicted(rows, tokenizer) == " Café.<end>"


def test_only_assistant_turns_count(tokenizer):
    rows = tokenize(CHAT, tokenizer, 100)
    assert tokenizer.decode(rows[0].input_ids) == tokenizer.apply_chat_template(CHAT.messages, tokenize=False)
    assert predicted(rows, tokenizer) == "Café.<end>No.<end>"


@pytest.mark.parametrize("max_length", [2, 4, 5, 10, 11, 100])
def test_a_long_text_continues_in_further_rows(tokenizer, max_length):
    rows = tokenize(Text("0123456789", PLACE), tokenizer, max_length)
    assert all(2 <= len(row.input_ids) <= max_length for row in rows)
    assert predicted(rows, tokenizer) == "123456789<end>"


def test_a_long_completion_is_refused_with_the_length_it_needs(tokenizer):
    with pytest.raises(MisconfigurationException, match=r"data\.jsonl, line 7: .*--data\.max_length 9"):
        tokenize(Completion("abcd", "efgh", PLACE), tokenizer, 8)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no system role') }}", "refuses this chat .no system role"),
        ("{{ messages[-1].content }}", "rewrites earlier turns"),
    ],
)
def test_an_unusable_chat_template_is_named(tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(MisconfigurationException, match=f"line 7: .*{message}"):
        tokenize(CHAT, tokenizer, 100)
