import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, LlamaTokenizer

from antiphon.generation.parsers.detokenizer import Detokenizer
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Logprob
from antiphon.text.tokenizer import Tokenizer
from tests.tiny import CHATML, byte_tokenizer

LETTERS = "ab 🦊龘"


def detokenize(pieces, *arguments, **options):
    detokenizer, released = Detokenizer(*arguments, **options), []
    for piece in pieces:
        if not detokenizer.stopped:
            released.append(detokenizer.push(piece, Logprob(0, piece, -1.0)))
    released.append(detokenizer.flush())
    spelled = b"".join(logprob.piece for _, logprobs in released for logprob in logprobs)
    return [text for text, _ in released], spelled


@settings(max_examples=400)
@given(
    st.text(LETTERS, max_size=12),
    st.text(LETTERS, min_size=1, max_size=3),
    st.sets(st.integers(1, 40)),
    st.booleans(),
)
def test_no_way_of_cutting_the_bytes_changes_the_text(text, stop, cuts, keep_stop):
    data = text.encode()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), 99])]
    texts, spelled = detokenize(pieces, [stop], keep_stop)
    before, found, _ = text.partition(stop)
    assert "".join(texts) == before + found * keep_stop == spelled.decode()


def test_text_is_held_only_while_it_could_be_a_stop():
    assert detokenize([b"one ST", b"O", b"RM S", b"TOP"], ["STOP"])[0] == ["one ", "", "STORM ", "", ""]


def test_a_character_cut_short_is_left_out():
    assert detokenize([b" hi", "🦊".encode()[:2]], drop_first_space=True) == (["hi", "", ""], b"hi")


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(tiny_llama)


def chat(tokenizer, content, arguments=None):
    messages = [{"role": "user", "content": content}]
    return tokenizer.encode_rendered(
        tokenizer.render_chat(messages, arguments or {}, add_generation_prompt=True)
    )


@given(
    st.lists(
        st.sampled_from(["<|im_end|>", "<|im_start|>", "<|", "im_end|>", "{{ 7 }}", "é🦊", "\n", "ab12"])
    )
)
def test_typed_special_tokens_stay_text(tokenizer, pieces):
    typed = "".join(pieces)
    tokens = chat(tokenizer, typed)
    assert [token for token in tokens if token in tokenizer.special_ids] == [1, 2, 1]
    assert (
        b"".join(map(tokenizer.piece, tokens)).decode()
        == f"<|im_start|>user\n{typed}<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "tools", "messages"])
def test_template_arguments_cannot_replace_the_template_or_its_options(tokenizer, name):
    with pytest.raises(InvalidRequest):
        chat(tokenizer, "hi", {name: "{{ 7 * 7 }}"})


def test_sentencepiece_tokens_spell_their_bytes(tmp_path):
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    ids = {token: index for index, token in enumerate(vocabulary)}
    LlamaTokenizer(vocab=ids, merges=[("▁", "a")], chat_template=CHATML).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert b"".join(map(tokenizer.piece, tokenizer.encode("a a🦊"))).decode() == " a a🦊"
    assert b"".join(map(tokenizer.piece, tokenizer.spell("a🦊"))).decode() == "a🦊"
    tokenizer.replace_template("<s>{{ messages[0].content }}</s>a")
    assert b"".join(map(tokenizer.piece, chat(tokenizer, "a</s>"))) == b"<s>a</s></s>a"


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral"])
def test_a_byte_level_tokenizer_that_claims_to_be_llamas_keeps_its_spaces(tmp_path, kind):
    """As DeepSeek's do, and the copies and fine-tunes that transformers does not know by name."""
    (honest := byte_tokenizer()).save_pretrained(tmp_path)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_bytes())
    path.write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}))
    tokenizer, text = Tokenizer(tmp_path, lambda: AutoConfig.for_model(kind)), "Two  words\n龘"
    assert tokenizer.encode(text) == honest.encode(text)
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode() == text
