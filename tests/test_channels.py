"""Reasoning is read where the model would have written it. Each template is small, and behaves as one family's does."""

from datetime import datetime

import pytest
from helpers import write_jsonl

from analysis_lib.chains.encoding import Encoder, Skip
from analysis_lib.chains.records import read_records
from analysis_lib.core.tokenization.model_input import TextGuard
from analysis_lib.models.tiny import tiny_tokenizer


def template(reply, opening):
    """A template that renders an assistant's message `m` as `reply`, and ends a prompt with `opening`."""
    turns = "{% if m.role == 'assistant' %}<|bot|>" + reply + "{% else %}<|{{ m.role }}|>{{ m.content }}{% endif %}"
    source = "{% for m in messages %}" + turns + "<|end|>{% endfor %}{% if add_generation_prompt %}<|bot|>" + opening
    return source.replace("\n", "{{ '\\n' }}") + "{% endif %}"


OFF, ANSWER = "enable_thinking is defined and not enable_thinking", "{{ m.content.split('</think>')[-1].strip() }}"
# Each has its template, and what a model writes before and after its reasoning.
FAMILIES = {
    "leaves the tag to the model": (
        template(
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n" + ANSWER,
            "{% if " + OFF + " %}<think>\n\n</think>\n\n{% endif %}",
        ),
        "<think>\n",
        "\n</think>\n\n",
    ),
    "has a line break before the tag": (
        template(
            "\n<think>{{ m.reasoning_content }}</think>\n" + ANSWER, "{% if " + OFF + " %}\n<think></think>{% endif %}"
        ),
        "\n<think>",
        "</think>\n",
    ),
    "names its channels": (
        template(
            "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|bot|>{% endif %}"
            "<|channel|>final<|message|>{{ m.content }}",
            "",
        ),
        "<|channel|>analysis<|message|>",
        "<|end|><|bot|><|channel|>final<|message|>",
    ),
    "closes the channel unless asked, and keeps reasoning only before a call": (
        template(
            "{% if m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}",
            "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
        ),
        "<|channel>thought\n",
        "\n<channel|>",
    ),
    "closes the channel unless asked, and keeps no reasoning": (
        template("</think>" + ANSWER, "{% if thinking %}<think>{% else %}</think>{% endif %}"),
        "<think>",
        "</think>",
    ),
    "opens the tag itself": (template(ANSWER, "<think>\n"), "<think>\n", "\n</think>\n\n"),
}
TAGS = ["<|user|>", "<|bot|>", "<|end|>", "<|channel|>", "<|message|>", "<|channel>", "<channel|>"]
USER, ASKED, THOUGHT = {"role": "user", "content": "Why?"}, "<|user|>Why?<|end|><|bot|>", "Add them.\nSo four."


@pytest.fixture(scope="module")
def chatty():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.fixture
def encode(chatty, tmp_path):
    def encode(source, row, **options):
        chatty.chat_template = source
        [record] = read_records(write_jsonl(tmp_path / "in.jsonl", [row]))
        chain = Encoder(chatty, len(chatty), None, datetime(2020, 2, 3), **options).encode(record)
        return chatty.decode(chain.prompt_ids), chatty.decode(chain.token_ids), chain

    return encode


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_channel_is_opened_exactly_once(encode, chatty, family):
    source, before, after = FAMILIES[family]
    tagged, whole = f"<think>\n{THOUGHT}\n</think>\n\n4", before + THOUGHT + after + "4"
    for row in [
        {"question": "Why?", "cot": THOUGHT},
        {"messages": [USER], "cot": THOUGHT},
        {"messages": [USER], "cot": before + THOUGHT},
        {"messages": [USER], "cot": before.lstrip() + THOUGHT},
        {"messages": [USER], "token_ids": chatty.encode(THOUGHT)},
        {"messages": [USER], "token_ids": chatty.encode(before + THOUGHT)},
        {"messages": [USER, said("4", reasoning_content=THOUGHT)], "cot": THOUGHT},
        {"messages": [USER, said(tagged)], "cot": THOUGHT},
    ]:
        assert "".join(encode(source, row)[:2]) == ASKED + before + THOUGHT, row
    for row in [
        {"question": "Why?", "response": whole},
        {"messages": [USER, said(whole)]},
        {"messages": [USER, said("4", reasoning_content=THOUGHT)]},
        {"messages": [USER, said([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "4"}])]},
    ]:
        assert "".join(encode(source, row)[:2]) == ASKED + whole, row
    another = "".join(encode(source, {"messages": [USER, said(tagged)]})[:2])  # whose line breaks may stay
    assert "".join(another.split()) == "".join((ASKED + whole).split())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reply", [said("It is 4.", reasoning=THOUGHT), said(f"<think>{THOUGHT}</think>It is 4.")])
def test_either_part_of_a_reply_can_be_left_out(encode, family, reply):
    source, row = FAMILIES[family][0], {"messages": [USER, reply]}
    whole = "".join(encode(source, row)[:2])
    for part, text in [("reasoning", THOUGHT), ("answer", "It is 4.")]:
        prompt, stored, chain = encode(source, row, reply_part=part)
        assert stored == text == chain.text[chain.offsets[0][0] : chain.offsets[-1][1]]
        assert whole.startswith(prompt + stored)


def test_thinking_that_is_switched_off_stays_off(encode):
    source, row = FAMILIES["leaves the tag to the model"][0], {"question": "Why?", "cot": "It is 4."}
    closed, off = ASKED + "<think>\n\n</think>\n\n", {"enable_thinking": False}
    assert encode(source, row, template_options=off)[0] == closed
    assert encode(source, row | {"chat_template_kwargs": off}, template_options={"enable_thinking": True})[0] == closed


def test_options_and_tools_reach_the_template(encode):
    source = "{{ reasoning_effort }} {{ tools[0].function.name }} " + template("{{ m.content }}", "")
    row = {"messages": [USER], "cot": "So.", "tools": [{"type": "function", "function": {"name": "add"}}]}
    assert encode(source, row, template_options={"reasoning_effort": "high"})[0] == "high add " + ASKED
    with pytest.raises(Skip, match="chat_template is not an option"):
        encode(source, row | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


def test_a_raw_prompt_and_a_template_with_no_channel_get_no_tag(encode):
    assert encode(FAMILIES["opens the tag itself"][0], {"prompt": "Why?", "cot": THOUGHT})[:2] == ("Why?", THOUGHT)
    assert encode(template("{{ m.content }}", ""), {"question": "Why?", "cot": THOUGHT})[:2] == (ASKED, THOUGHT)


@pytest.mark.parametrize("has_template", [True, False])
def test_a_question_that_spells_a_token_stays_text_and_a_chains_tag_does_not(encode, chatty, has_template):
    question, ends = "Is </think> or <|end|></s> a tag?", chatty.convert_tokens_to_ids(["</think>", "<|end|>", "</s>"])
    source = FAMILIES["opens the tag itself"][0] if has_template else None
    prompt, _, chain = encode(source, {"question": question, "cot": "Yes.\n</think>\n\n4"})
    assert question in prompt and [chain.prompt_ids.count(each) for each in ends] == [0, has_template, 0]
    assert chain.token_ids.count(ends[0]) == 1


def test_such_text_has_the_tokens_that_it_would_have_if_there_were_no_such_token(chatty, tokenizer):
    guard, text = TextGuard(chatty), "the answer<|end|> is </think>then"
    assert guard.ids(guard.marked(text)) == tokenizer.encode(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_spellings_of_a_conversation_are_read_alike(encode, family):
    source, before, after = FAMILIES[family]
    in_parts = {"role": "user", "content": [{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]}
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}
    for row in [
        {"messages": [in_parts, said("4", reasoning=THOUGHT)]},
        {"messages": [USER, said(THOUGHT, channel="analysis"), said("4", channel="final")]},
        {"messages": [USER, said("\n\n4", reasoning_content=THOUGHT + "\n")]},
        {"messages": [USER, said("4", reasoning_details=[{"type": "reasoning.text", "text": THOUGHT}])]},
        {"question": "Why?", "output": [summary, said([{"type": "output_text", "text": "4"}])]},
        {"question": "Why?", "response": f"analysis{THOUGHT}assistantfinal4"},
    ]:
        assert "".join(encode(source, row)[:2]) == ASKED + before + THOUGHT + after + "4", row
    tagged = "".join(encode(source, {"messages": [USER, said("4", reasoning=f"<think>{THOUGHT}</think>")]})[:2])
    assert "".join(tagged.split()) == "".join((ASKED + before + THOUGHT + after + "4").split())


def test_a_part_that_is_not_text_is_not_left_out_in_silence(encode):
    asked = {"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}, {"type": "text", "text": "?"}]}
    with pytest.raises(Skip, match=r"not text \(image_url\)"):
        encode(template("{{ m.content }}", ""), {"messages": [asked], "cot": "So."})


def test_tags_that_are_not_the_chains_own_do_not_divide_it(encode):
    source, final = FAMILIES["names its channels"][0], "<|channel|>final<|message|>4"
    row = {"question": "Why?", "response": "<think>Use <thinking> tags.</think>4"}
    assert encode(source, row, reply_part="answer")[1] == "4"
    assert "".join(encode(source, {"question": "Why?", "response": final})[:2]) == ASKED + final
    source = template("{% if loop.last and m.thinking %}<t>{{ m.thinking }}</t>{% endif %}{{ m.content }}", "")
    row = {"messages": [USER, said("<think>Old.</think>3"), USER], "cot": "So."}
    assert encode(source, row)[0] == ASKED + "3<|end|>" + ASKED + "<t>"
