"""Training on conversations, against transformers' assistant mask and loss."""

import json
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as tf
from conftest import (
    assert_same_weights,
    create_random_model,
    format_flags,
    generate_text,
    load_file,
    run_python,
    train_with,
)
from test_chunked_loss import create_chunked_copy, get_gradients
from test_graphed_step import WARNING, traces  # noqa: F401 (a fixture)
from test_processes import TORCHRUN
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.nn import functional as F
from torch.testing import assert_close

from nanogqa import load
from nanogqa.commands import compare
from nanogqa.conversion import calibration
from nanogqa.conversion.source_text import SourceText
from nanogqa.corpus.legacy import ReaderV2, build_chat_renderer_v2
from nanogqa.corpus.loading import open_split
from nanogqa.corpus.prepare import prepare_corpus, tokenize_cached
from nanogqa.training import chunked_loss, plan
from nanogqa.training.metrics import read_losses
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.training.soft_targets import Teacher
from nanogqa.utils.files import require_version

CPU = torch.device("cpu")
BLOCK_SIZE = 160
SETTINGS = {"init_from": "source", "dataset": "chat.jsonl", "device": "cpu", "dtype": "float32"}
SETTINGS |= {"log_interval": 1, "eval_iters": 0}

# BEGIN and END surround what the assistant generates.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        "BEGIN{{ m.content + '<|im_end|>' }}END{% else %}{{ m.content + '<|im_end|>' }}{% endif %}"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
        "{% endif %}"
    ),
    # It trims the content, and moves the system message into the last user turn.
    "llama": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}"
        "{% endif %}{{ m.content | trim }} [/INST]{% elif m.role == 'assistant' %}"
        "BEGIN{{ m.content | trim }}{{ eos_token }}END{% endif %}{% endfor %}"
    ),
    # A turn's stop token is not eos_token, which follows only the last turn.
    "phi": (
        "{% for m in messages %}{{ m.role + ':\n' }}{% if m.role == 'assistant' %}"
        "BEGIN{{ m.content or '' }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
        "<|end|>END{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{{ 'assistant:\n' if add_generation_prompt else eos_token }}"
    ),
}


def format_template(template, has_markers):
    begin, end = ("{% generation %}", "{% endgeneration %}") if has_markers else ("", "")
    return template.replace("BEGIN", begin).replace("END", end)


def save_source(template, has_markers=False):
    """Save a random model as `source`. Returns it, and its tokenizer with a marked template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator([generate_text(50) + "assistant user\n" * 50], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = format_template(template, has_markers)
    tokenizer.save_pretrained("source")
    tokenizer.chat_template = format_template(template, has_markers=True)
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=BLOCK_SIZE,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = tf.LlamaForCausalLM(config).eval()
    model.save_pretrained("source")
    return model, tokenizer


def create_conversations(count):
    """With repeated, empty, non-ASCII and untrimmed contents, some equal to the template's text."""
    rng = random.Random(0)
    contents = ["Ann sees Bob.", " Cleo\n", "\nDan", "", "assistant", "é🙂", generate_text(1)]
    conversations = []
    for index in range(count):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 2)
        messages = [{"role": role, "content": rng.choice(contents)} for role in roles]
        messages[-2]["content"] += str(index)
        conversations.append(messages)
    return conversations


def write_conversations(conversations, name="chat.jsonl"):
    Path(name).write_text("".join(json.dumps({"messages": c}) + "\n" for c in conversations))
    return conversations


def encode_reference(tokenizer, conversations, length=BLOCK_SIZE + 1, tools=None):
    """transformers' input_ids, labels and attention_mask, padded on the right."""
    rows = []
    for messages in conversations:
        encoded = tokenizer.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
        ids = torch.tensor(encoded["input_ids"])
        labels = ids.where(torch.tensor(encoded["assistant_masks"]) == 1, -100)
        padding = (0, length - len(ids))
        rows.append([F.pad(ids, padding), F.pad(labels, padding, value=-100)])
        rows[-1].append(F.pad(torch.ones_like(ids), padding))
    keys = ("input_ids", "labels", "attention_mask")
    return dict(zip(keys, map(torch.stack, zip(*rows, strict=True)), strict=True))


def open_chat_split(name="train", block_size=BLOCK_SIZE, dataset="chat.jsonl"):
    return open_split(prepare_corpus(dataset, "source"), name, block_size)


def assert_rows_match(split, tokenizer, conversations, tools=None):
    x, y = split.get_batch(split.get_eval_offsets(0), CPU)
    expected = encode_reference(tokenizer, conversations, split.block_size + 1, tools)
    assert torch.equal(x, expected["input_ids"][:, :-1])
    assert torch.equal(y, expected["labels"][:, 1:].clamp(min=-1))


@pytest.mark.parametrize("has_markers", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_mask_and_losses_equal_those_of_transformers(name, has_markers):
    model, tokenizer = save_source(TEMPLATES[name], has_markers)
    conversations = write_conversations(create_conversations(40))
    assert_rows_match(open_chat_split(), tokenizer, conversations[:36])
    train_with(**SETTINGS, max_iters=1, batch_size=3, gradient_accumulation_steps=12, out_dir="run")
    with torch.no_grad():
        train_loss = model(**encode_reference(tokenizer, conversations[:36])).loss.item()
        val_loss = model(**encode_reference(tokenizer, conversations[36:])).loss.item()
    assert read_losses(Path("run"), "loss")[1] == pytest.approx(train_loss, abs=1e-4)
    assert read_losses(Path("run"), "val_loss")[0] == pytest.approx(val_loss, abs=1e-4)


def test_tool_calls_are_targets_and_tool_results_are_not():
    _, tokenizer = save_source(TEMPLATES["phi"])
    messages = [
        {"role": "assistant", "content": "Ann"},
        {"role": "user", "content": "Bob"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "sees"}]},
        {"role": "tool", "content": "Cleo"},
        {"role": "assistant", "content": "Dan<|end|>Ann", "tool_calls": [{"name": "likes"}]},
        {"role": "user", "content": "Bob"},
    ]
    write_conversations([messages])
    assert_rows_match(open_chat_split(), tokenizer, [messages])


@pytest.mark.parametrize("has_markers", [False, True])
@pytest.mark.parametrize("dataset", ["chat.jsonl", "chat.parquet"])
def test_tool_definitions_are_rendered_and_are_not_targets(dataset, has_markers):
    template = TEMPLATES["phi"].replace("if m.tool_calls", "if 'tool_calls' in m")
    template = template.replace("BEGIN", "BEGIN>")  # a turn begins before its content
    _, tokenizer = save_source("{{ tools | tojson }}" + template, has_markers)
    tools = [{"name": "sees"}, {"name": "likes", "strict": True}]
    messages = [
        {"role": "user", "content": "Bob"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "sees"}]},
        {"role": "tool", "content": "Cleo"},
        {"role": "assistant", "content": "Dan"},
    ]
    Path("chat.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    # Parquet gives every message a tool_calls field, which is null in three of them.
    table = pa.Table.from_pylist([{"messages": messages, "tools": json.dumps(tools)}])
    pq.write_table(table, "chat.parquet")
    assert_rows_match(open_chat_split(dataset=dataset), tokenizer, [messages], tools)


@pytest.mark.parametrize(
    ("tools", "message"), [("sees", "not valid JSON"), (["sees"], "not a list of objects")]
)
def test_invalid_tool_definitions_are_refused(tools, message):
    save_source(TEMPLATES["phi"])
    record = {"messages": create_conversations(1)[0], "tools": tools}
    Path("chat.jsonl").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=f"line 1: field tools is {message}"):
        prepare_corpus("chat.jsonl", "source")


def test_reasoning_that_only_the_last_turn_keeps_is_a_target():
    _, tokenizer = save_source(
        "{% for m in messages %}{{ m.role + ': ' }}{% if m.role != 'assistant' %}{{ m.content }}"
        "</s>{% else %}BEGIN{% set reasoning, _, answer = m.content.rpartition('#') %}"
        "{% if loop.last %}({{ reasoning }}){% endif %}{{ answer }}</s>END{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    turn = [{"role": "user", "content": "Ann"}, {"role": "assistant", "content": "Bob#Cleo"}]
    write_conversations([2 * turn])
    assert_rows_match(open_chat_split(), tokenizer, [2 * turn])


def test_markers_decide_the_mask_and_a_stop_token_after_them_is_added():
    template = "{% for m in messages %}{{ m.role }}: {% if m.role == 'bot' %}BEGIN{{ m.content }}"
    template += "END{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    _, tokenizer = save_source(template, has_markers=True)
    write_conversations([[{"role": "user", "content": "?"}, {"role": "bot", "content": "é\r\n."}]])
    _, y = open_chat_split().get_batch([0], CPU)
    assert tokenizer.decode(y[y >= 0]) == "é\n.</s>"


def test_template_without_a_stop_token_between_turns_never_trains_on_the_user():
    template = "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}</s>"
    _, tokenizer = save_source(template)
    turns = [("user", "Ann"), ("assistant", "Bob"), ("user", "Cleo"), ("assistant", "Dan")]
    write_conversations([[{"role": role, "content": content} for role, content in turns]])
    _, y = open_chat_split().get_batch([0], CPU)
    assert tokenizer.decode(y[y >= 0]) == "BobDan\n</s>"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_accumulated_gradient_equals_that_of_one_batch(is_chunked, monkeypatch):
    model, tokenizer = save_source(TEMPLATES["chatml"])
    conversations = write_conversations(create_conversations(9))
    gradients = []

    def record_gradients(optimizer):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients.append(torch.cat([p.grad.flatten() for p in parameters]))

    monkeypatch.setattr(MuonAdamW, "step", record_gradients)
    monkeypatch.setitem(chunked_loss.MAX_CHUNK_LOGITS, "cpu", 0 if is_chunked else 2**30)
    for batch_size in (8, 1):
        shape = {"batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        train_with(**SETTINGS, **shape, max_iters=1, grad_clip=0, out_dir=f"run{batch_size}")
    assert_close(*gradients)
    model(**encode_reference(tokenizer, conversations[:8])).loss.backward()
    expected_norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert_close(gradients[1].norm(), expected_norm)


def test_resumed_graphed_and_two_rank_runs_equal_the_plain_run(traces, monkeypatch, capsys):  # noqa: F811
    save_source(TEMPLATES["llama"])
    write_conversations(create_conversations(30))
    settings = SETTINGS | {"batch_size": 2, "gradient_accumulation_steps": 4, "optimizer": "adamw"}
    settings |= {"lr_decay_iters": 6, "batch_warmup": 0.34, "learning_rate": 0.01}
    train_with(**settings, max_iters=6, out_dir="expected")
    train_with(**settings, max_iters=6, out_dir="graphed")
    assert traces and WARNING not in capsys.readouterr().err
    monkeypatch.setattr(plan, "should_use_graph", lambda *_: False)
    train_with(**settings, max_iters=3, out_dir="resumed")
    train_with(init_from="resume", out_dir="resumed", max_iters=6)
    assert_same_weights("expected", "resumed")
    run_python(*TORCHRUN, "train.py", *format_flags(**settings, max_iters=6, out_dir="ranks"))
    for name in ("graphed", "ranks"):
        assert_same_weights("expected", name, atol=1e-4)
        for key in ("loss", "val_loss"):
            expected = read_losses(Path("expected"), key)
            assert read_losses(Path(name), key) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_distillation_loss_is_the_mean_over_targets(is_chunked):
    reference = create_random_model()
    teacher = create_random_model()
    student = create_chunked_copy(reference, 4)
    if not is_chunked:
        del student.compute_loss
    x, y = torch.randint(50, (2, 3, 11))
    y = y.clone()
    y[:2, 2:] = -1  # a whole chunk is ignored
    log_probs = reference(x).log_softmax(-1)[y >= 0]
    soft_loss = -(teacher(x).softmax(-1)[y >= 0] * log_probs).sum(-1).mean()
    expected = 0.25 * soft_loss + 0.75 * F.nll_loss(log_probs, y[y >= 0])
    loss = student(x, Teacher(teacher, 0.25, is_chunked).compute_targets(x, y))
    loss.backward()
    expected.backward()
    assert_close(loss, expected)
    assert_close(get_gradients(student), get_gradients(reference))


def test_conversion_and_compare_do_not_count_padding(monkeypatch, capsys):
    model, tokenizer = save_source(TEMPLATES["chatml"])
    conversations = write_conversations(create_conversations(30))
    monkeypatch.setitem(sys.modules, "numba", None)  # compiling its kernels takes a minute
    calibration_tokens = []

    def record_tokens(tokens, *args):
        calibration_tokens.append(tokens)
        return tokens

    monkeypatch.setattr(calibration, "insert_unseen_tokens", record_tokens)
    monkeypatch.setattr(SourceText, "sample_code", lambda *args: [])
    monkeypatch.setattr(SourceText, "generate_passages", lambda self, count: [9] * count)
    train_with(**SETTINGS, n_kv_head=1, fit_iters=2, max_iters=1, out_dir="run")
    assert (calibration_tokens[0] != 9).any() and (calibration_tokens[0] != 0).all()
    capsys.readouterr()
    compare.main({"init_from": "run", "source": "source", "dataset": "chat.jsonl", "json": True})
    report = json.loads(capsys.readouterr().out)

    batch = encode_reference(tokenizer, conversations[27:])
    is_target = batch["labels"][:, 1:] >= 0
    with torch.no_grad():
        outputs = model(**batch)
        pooled_logits = load("run", "cpu")[0](batch["input_ids"][:, :-1])[is_target]
    p = torch.distributions.Categorical(logits=outputs.logits[:, :-1][is_target])
    q = torch.distributions.Categorical(logits=pooled_logits)
    assert report["tokens"] == is_target.sum()
    assert report["source_loss"] == pytest.approx(outputs.loss.item(), abs=1e-4)
    expected_kl = torch.distributions.kl_divergence(p, q).mean().item()
    assert report["kl"] == pytest.approx(expected_kl, rel=0.01)
    assert report["agreement"] == pytest.approx((p.mode == q.mode).float().mean().item())


def test_each_epoch_visits_every_conversation_once():
    save_source(TEMPLATES["chatml"])
    write_conversations(create_conversations(20))
    split = open_chat_split()
    first_epoch = split.get_train_offsets(3, range(18))
    second_epoch = split.get_train_offsets(3, range(18, 36))
    assert sorted(first_epoch) == sorted(second_epoch) == split.get_eval_offsets(0)
    assert second_epoch != first_epoch != split.get_train_offsets(4, range(18))


def test_conversation_longer_than_block_size_is_skipped_whole_or_refused(capsys):
    _, tokenizer = save_source(TEMPLATES["chatml"])
    conversations = write_conversations(create_conversations(20))[:18]
    lengths = [len(tokenizer.apply_chat_template(c)["input_ids"]) for c in conversations]
    block_size = sorted(lengths)[12] - 1
    kept = [c for c, length in zip(conversations, lengths, strict=True) if length <= block_size + 1]
    assert_rows_match(open_chat_split(block_size=block_size), tokenizer, kept)
    assert f"{18 - len(kept)} of the train split's 18 conversations" in capsys.readouterr().err
    with pytest.raises(ValueError, match=f"The longest needs block_size={max(lengths) - 1}"):
        open_chat_split(block_size=min(lengths))


@pytest.mark.parametrize("count", [1, 2])
def test_smallest_file_trains_and_unanswered_conversation_is_skipped(count, capsys):
    _, tokenizer = save_source(TEMPLATES["chatml"])
    conversations = create_conversations(count)
    write_conversations([[{"role": "user", "content": "Ann"}], *conversations])
    train_with(**SETTINGS, max_iters=2, batch_size=1, learning_rate=0.01, out_dir="run")
    losses = read_losses(Path("run"), "loss")
    assert losses[2] < losses[1]
    stderr = capsys.readouterr().err
    assert "no assistant turn: 1" in stderr
    assert ("uses the train split's" in stderr) == (count == 1)
    assert_rows_match(open_chat_split("val"), tokenizer, conversations[-1:])


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([[{"role": "gpt", "content": "Ann"}]], 'no message with "role": "assistant"'),
        ([*create_conversations(1), "Ann"], "chat.jsonl has plain text"),
        (["Ann", *create_conversations(1)], "chat.jsonl has a conversation"),
        ([create_conversations(2)], "line 1: the field is a list of conversations"),
        ([[{"role": "assistant", "content": "\ud800"}]], "line 1: .*surrogates"),
    ],
)
def test_invalid_chat_dataset_is_refused(records, message):
    save_source(TEMPLATES["chatml"])
    write_conversations(records)
    with pytest.raises(ValueError, match=message):
        prepare_corpus("chat.jsonl", "source")


def test_prepared_chat_data_reopens_and_has_a_version_that_older_releases_refuse(text):
    _, tokenizer = save_source(TEMPLATES["chatml"])
    conversations = create_conversations(5)
    Path("set").mkdir()
    write_conversations(conversations[:2], "set/train.jsonl")
    write_conversations(conversations[2:], "set/val.jsonl")
    directory = prepare_corpus("set", "source").directory
    assert_rows_match(open_chat_split("val", dataset=str(directory)), tokenizer, conversations[2:])

    def require_released_version(directory):
        version = json.loads((directory / "meta.json").read_text())["format_version"]
        require_version(directory, version, max_version=1)

    require_released_version(prepare_corpus(str(text), "source").directory)
    with pytest.raises(ValueError, match="Upgrade nanogqa"):
        require_released_version(directory)


def test_run_begun_on_unmasked_conversations_resumes_on_them(monkeypatch):
    save_source(TEMPLATES["llama"])
    write_conversations(create_conversations(30))
    spec = load("source", "cpu")[1].spec
    reader = ReaderV2(None, build_chat_renderer_v2(spec))
    released_corpus = tokenize_cached([Path("chat.jsonl")], [], spec, reader)
    assert not released_corpus.is_chat
    with monkeypatch.context() as patch:
        patch.setattr("nanogqa.training.data.prepare_corpus", lambda *_: released_corpus)
        train_with(**SETTINGS, block_size=16, max_iters=1, out_dir="run")
    train_with(init_from="resume", out_dir="run", max_iters=2)
    checkpoint = load_file("run/ckpt.pt")
    assert (checkpoint["iter"], checkpoint["data"]) == (2, released_corpus.fingerprint)
