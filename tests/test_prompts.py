"""What the model reads before a chain, and which tokens are the chain's."""

from datetime import datetime

import pytest
from tokenizers import processors
from transformers import LlamaTokenizer

from analysis_lib.chains.encoding import Encoder, Skip
from analysis_lib.chains.records import Record
from analysis_lib.models.tiny import tiny_tokenizer

CHAIN, QUESTION = "Add them.\nSo four.", {"role": "user", "content": "Q"}
LOOP = "{% for m in messages %}[{{ m.role }}]BODY;{% endfor %}{% if add_generation_prompt %}[assistant]OPEN{% endif %}"
PLAIN = LOOP.replace("BODY", "{{ m.content }}").replace("OPEN", "")
# One that writes the reasoning field, and one that drops reasoning from a reply and opens the tag itself.
KEEPS = PLAIN.replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<r>{{ m.reasoning_content }}</r>{% endif %}{{ m.content }}"
)
DROPS = LOOP.replace("BODY", "{{ m.content.split('</think>')[-1] }}").replace("OPEN", "{{ '<think>\\n' }}")


def encode(tokenizer, **fields):
    encoder = Encoder(tokenizer, 512, None, day=datetime(2020, 2, 3))
    return encoder.encode(Record(0, 0, "line 1", {}, **fields))


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.mark.parametrize(
    ("template", "later", "chain", "read"),
    [
        (PLAIN, [reply(CHAIN)], CHAIN, ""),
        (PLAIN, [reply("Add them.\n\n So four.")], CHAIN, ""),
        (PLAIN, [reply(f"<think>\n{CHAIN}\n</think>4")], CHAIN, "<think>\n"),
        (PLAIN, [reply(f"<think>\n{CHAIN}\n</think>4")], "\n" + CHAIN, "<think>"),
        (PLAIN, [reply("4", reasoning_content=CHAIN)], CHAIN, ""),
        (PLAIN, [reply([{"type": "text", "text": CHAIN}])], CHAIN, ""),
        (PLAIN, [reply(CHAIN), QUESTION, reply("Yes.")], CHAIN, ""),
        (PLAIN, [reply("5"), QUESTION, reply(CHAIN)], CHAIN, "5;[user]Q;[assistant]"),
        (PLAIN, [reply("<think>\n")], CHAIN, "<think>\n"),
        (KEEPS, [reply("4", reasoning_content=CHAIN)], CHAIN, "<r>"),
        (KEEPS, [reply(CHAIN, reasoning_content="Hm.")], CHAIN, "<r>Hm.</r>"),
        (DROPS, [reply(f"<think>\n{CHAIN}</think>4")], CHAIN, "<think>\n"),
        (DROPS, [reply("4", reasoning_content=CHAIN)], CHAIN, "<think>\n"),
        (DROPS, [reply(f"<think>\n{CHAIN}</think>4")], f"<think>\n{CHAIN}</think>4", ""),
        (DROPS, [], f"<think>\n{CHAIN}", ""),
    ],
)
@pytest.mark.parametrize("form", ["text", "ids", "both"])
def test_a_transcript_is_read_up_to_the_chain(template, later, chain, read, form):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    ids = None if form == "text" else tokenizer.encode(chain + "</s>")
    found = encode(tokenizer, messages=[QUESTION, *later], text=None if form == "ids" else chain, token_ids=ids)
    assert tokenizer.decode(found.prompt_ids) == "[user]Q;[assistant]" + read


@pytest.mark.parametrize("later", [[reply("It is 4.")], [reply(CHAIN), QUESTION]])
def test_messages_that_could_be_read_two_ways_are_skipped(tokenizer, later):
    with pytest.raises(Skip, match="End the messages with the question"):
        encode(tokenizer, messages=[QUESTION, *later], text=CHAIN)


@pytest.mark.parametrize(
    ("pad", "prompt", "chain", "bare"),
    [
        ("<pad>", [0, 0, 1, 40], [50, 2, 0, 0], ([1, 40], [50, 2])),
        ("<pad>", [40], [50, 0], ([40], [50])),
        ("<pad>", [40], [50, 2, 2, 2], ([40], [50, 2])),
        ("</s>", [2, 2, 40], [50, 2, 2], ([40], [50, 2])),
        ("<pad>", [40, 0], [50, 0, 51, 2], ([40, 0], [50, 0, 51, 2])),
    ],
)
def test_padding_is_left_out_and_counted(pad, prompt, chain, bare):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = pad
    found = encode(tokenizer, prompt_token_ids=prompt, token_ids=chain)
    assert (found.prompt_ids, found.token_ids) == bare
    assert found.padding_tokens == len(prompt + chain) - len(bare[0] + bare[1])


def test_a_pad_token_within_the_text_is_kept(tokenizer):
    ids = tokenizer.encode("It is <pad><pad> here")
    assert encode(tokenizer, text="It is <pad><pad> here", token_ids=ids).token_ids == ids


@pytest.mark.parametrize(("prompt", "first"), [("k\n", "O"), ("k", "▁O")])
def test_sentencepiece_adds_no_second_space_after_a_prompt(prompt, first):
    pieces = {piece: number for number, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "\n", "O", "k", "▁O"])}
    found = encode(LlamaTokenizer(vocab=pieces, merges=[("▁", "O")]), prompt=prompt, text="Ok")
    assert (found.token_ids, found.offsets) == ([pieces[first], pieces["k"]], [(0, 1), (1, 2)])


def test_a_mismatch_names_the_first_difference(tokenizer):
    with pytest.raises(Skip, match=r"at character 3 they have '' and it has '\\n'"):
        encode(tokenizer, text="So.\n", token_ids=tokenizer.encode("So."))


def test_a_start_token_goes_before_a_prompt_once_and_never_before_a_chain():
    tokenizer = tiny_tokenizer()
    marks = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = marks
    for prompt, read in [("Why?", "<s>Why?"), ("<s>Why?", "<s>Why?"), (None, "")]:
        chain = encode(tokenizer, text="So.", prompt=prompt)
        assert (tokenizer.decode(chain.prompt_ids), tokenizer.decode(chain.token_ids)) == (read, "So.")


def test_a_templates_date_is_the_day_the_run_began():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = """{{ "Today: " + strftime_now('%d %m %Y') }} {{ messages[0].content }}"""
    chain = encode(tokenizer, text="So.", messages=[{"role": "user", "content": "Why?"}])
    assert tokenizer.decode(chain.prompt_ids) == "Today: 03 02 2020 Why?"
