"""From an example to token ids, with labels only where the loss should count."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from examples.finetune.records import Chat, Completion, Example, Text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100


class Row(NamedTuple):
    """`labels` line up with `input_ids`; the model shifts them."""

    input_ids: list[int]
    labels: list[int]


def tokenize(example: Example, tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Row]:
    """Return the example's rows: several for a long text, else one. No token is dropped."""
    match example:
        case Text(text):
            ids = _ended(_labelled(tokenizer, text, [(0, len(text))]), tokenizer).input_ids
            # A row's first token is never predicted, so it repeats the last one of the row before.
            windows = [ids[start : start + max_length] for start in range(0, len(ids) - 1, max_length - 1)]
            rows = [Row(window, window) for window in windows]
        case Completion(prompt, completion):
            text = prompt + completion
            rows = [_ended(_labelled(tokenizer, text, [(len(prompt), len(text))]), tokenizer)]
        case Chat():
            text, spans = _rendered(example, tokenizer)
            rows = [_labelled(tokenizer, text, spans, add_special_tokens=False)]  # the template has added them

    if not any(label != IGNORED for row in rows for label in row.labels[1:]):
        raise example.place.error("the example has no token to predict", "Make it longer, or remove it")
    if (length := len(rows[0].input_ids)) > max_length:
        raise example.place.error(
            f"the example has {length} tokens, more than `max_length` ({max_length})",
            f"Shorten it, or add `--data.max_length {length}`",
        )
    return rows


def _labelled(
    tokenizer: PreTrainedTokenizerBase, text: str, spans: list[tuple[int, int]], *, add_special_tokens: bool = True
) -> Row:
    """Tokenize the text in one piece, as the model meets it in use, and label the tokens that touch a span."""
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    labels = [
        token if any(start < span_end and end > span_start for span_start, span_end in spans) else IGNORED
        for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    return Row(encoded["input_ids"], labels)


def _ended(row: Row, tokenizer: PreTrainedTokenizerBase) -> Row:
    """End the row with exactly one counted end-of-sequence token, so that the model learns to stop."""
    end = tokenizer.eos_token_id
    if end is None:
        return row
    kept = len(row.input_ids) - (row.input_ids[-1:] == [end])
    return Row([*row.input_ids[:kept], end], [*row.labels[:kept], end])


def _rendered(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[tuple[int, int]]]:
    """Return the chat as its template writes it, and the span of characters of each assistant turn."""
    from jinja2 import TemplateError

    other_form = 'Choose another model, or write the example as {"prompt": ..., "completion": ...}'
    if not tokenizer.chat_template:
        raise chat.place.error("this is a chat, but the model has no chat template", other_form)

    def render(count: int, *, open_turn: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(chat.messages[:count], tokenize=False, add_generation_prompt=open_turn)
        except TemplateError as error:
            cause = f"the model's chat template refuses this chat ({error})"
            raise chat.place.error(cause, "Change the messages as it asks") from None

    # Few templates mark the assistant's turns, so each is found as what its message adds to the text.
    text, spans = render(len(chat.messages)), []
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            before, through = render(index, open_turn=True), render(index + 1)
            if not (text.startswith(through) and through.startswith(before)):
                cause = "the model's chat template rewrites earlier turns, so the assistant's cannot be found"
                raise chat.place.error(cause, other_form)
            spans.append((len(before), len(through)))
    return text, spans
