"""`complete` on a list of chat messages, against transformers."""

import pytest
from conftest import create_random_model, load_copy
from tiny_hf_model import save_tiny_model

from nanogqa import load

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role[0] }} {{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}a{% endif %}"
)
END_OF_TURN_ID = 3
GREEDY = {"temperature": 0, "max_new_tokens": 16}
USER_MESSAGE = {"role": "user", "content": "Ann sees"}
CONVERSATIONS = [
    [
        {"role": "system", "content": "Bob"},
        {"role": "user", "content": name},
        {"role": "assistant", "content": "likes Dan"},
        {"role": "user", "content": verb},
    ]
    for name in ("Ann", "Bob", "Cleo", "Dan")
    for verb in ("sees", "likes", "fears", "calls Ann")
]


@pytest.fixture(scope="module")
def chat_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    reference, tokenizer = save_tiny_model(directory, "llama", TEMPLATE)
    return load(directory, "cpu", engine="torch")[0], reference, tokenizer


@pytest.fixture
def model(chat_models):
    return chat_models[0]


def test_answers_match_transformers_and_stop_at_end_of_turn(chat_models):
    model, reference, tokenizer = chat_models
    expected = []
    last_ids = []
    for messages in CONVERSATIONS:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        stop_ids = [tokenizer.eos_token_id, END_OF_TURN_ID]
        ids = reference.generate(**inputs, max_new_tokens=16, eos_token_id=stop_ids)[0].tolist()
        last_ids.append(ids[-1])
        text = tokenizer.decode(ids[:-1] if ids[-1] in stop_ids else ids)
        expected.append(text.removeprefix(tokenizer.decode(inputs["input_ids"][0])))
    assert END_OF_TURN_ID in last_ids
    assert model.complete(CONVERSATIONS, **GREEDY) == expected
    assert model.complete(CONVERSATIONS[0], **GREEDY) == expected[0]
    assert "".join(model.stream_text(CONVERSATIONS[0], **GREEDY)) == expected[0]


def test_with_chat_a_string_is_a_conversation_of_one_message(model):
    answers = model.complete(["Ann sees", [USER_MESSAGE]], chat=True, **GREEDY)
    assert answers == [model.complete([USER_MESSAGE], **GREEDY)] * 2
    assert answers[0] != model.complete("Ann sees", **GREEDY)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (USER_MESSAGE, {}, "a list of messages"),
        (["Ann", USER_MESSAGE], {}, "message 0 must be a dict"),
        ([{"from": "human", "value": "Ann"}], {}, "role of message 0 must be one of"),
        ([USER_MESSAGE, {"role": "User", "content": "Ann"}], {}, "message 1 .* not 'User'"),
        ([{"role": "user"}], {}, "content of message 0 must be a string"),
        ([{"role": "user", "content": ["Ann"]}], {}, "content of message 0 must be a string"),
        ([USER_MESSAGE, {"role": "assistant", "content": "Bob"}], {}, "last message"),
        ([USER_MESSAGE], {"system": "Bob", "chat": True}, "role='system'"),
        (["Ann", [USER_MESSAGE]], {}, "needs chat=True"),
    ],
)
def test_malformed_conversation_is_refused(model, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        model.complete(prompt, **options)


def test_model_without_template_refuses_a_conversation():
    with pytest.raises(ValueError, match="has no chat template"):
        load_copy(create_random_model()).complete([USER_MESSAGE])
