"""`get_export_unsupported_reasons` predicts what an export does, without weights."""

from dataclasses import replace
from pathlib import Path

import pytest
from conftest import create_random_model, to_checkpoint
from test_formats import CONFIGS, save_hf_model, save_llama2_style_model
from test_rope_scaling import CUSTOM_RAMP, LONGROPE_SCALING, YARN_SCALING

from nanogqa.formats.export import export_checkpoint
from nanogqa.formats.export_support import get_export_unsupported_reasons
from nanogqa.formats.sources import load_checkpoint


def assert_predicts_export(source, hf_reason, gguf_reason):
    reasons = get_export_unsupported_reasons(
        source.config, source.tokenizer.spec, source.origin, source.edits
    )
    assert list(reasons) == ["hf", "gguf"]
    for (export_format, reason), expected in zip(
        reasons.items(), (hf_reason, gguf_reason), strict=True
    ):
        directory = Path(export_format)
        if expected is None:
            assert reason is None
            export_checkpoint(source, directory, export_format == "gguf", None)
            assert list(directory.iterdir())
        else:
            assert expected in reason
            with pytest.raises(ValueError) as raised:
                export_checkpoint(source, directory, export_format == "gguf", None)
            assert str(raised.value) == reason and not directory.exists()


@pytest.mark.parametrize(
    ("settings", "hf_reason", "gguf_reason"),
    [
        ({"n_kv_head": 2}, None, None),
        ({"arch": "gpt2", "n_kv_head": 2}, "no grouped heads", None),
        ({"n_embd": 70, "n_head": 4, "head_dim": 16, "qkv_bias": True}, "no family", None),
        ({"qk_norm": True, "qkv_bias": True}, "no qkv_bias", "no qkv_bias"),
        ({"qk_norm": True, "rope_scaling": LONGROPE_SCALING}, None, "rope_type=longrope"),
        ({"qk_norm": True, "rope_scaling": YARN_SCALING | CUSTOM_RAMP}, None, "beta_fast"),
        ({"block_size": 32, "rope_scaling": YARN_SCALING | CUSTOM_RAMP}, None, None),
    ],
    ids=range(7),
)
def test_reasons_for_a_config_match_the_export(settings, hf_reason, gguf_reason):
    assert_predicts_export(to_checkpoint(create_random_model(**settings)), hf_reason, gguf_reason)


def test_a_tokenizer_that_llama_cpp_lacks_is_a_reason():
    save_hf_model(CONFIGS[0])
    assert_predicts_export(load_checkpoint("source"), None, "no tokenizer that matches")


def test_a_failing_chat_template_is_a_reason():
    save_llama2_style_model()
    Path("source/chat_template.jinja").write_text("{{ raise_exception('no system message') }}")
    assert_predicts_export(load_checkpoint("source"), None, "no system message")


def test_recorded_edits_are_a_reason():
    source = replace(to_checkpoint(create_random_model()), edits={"attend": None})
    assert_predicts_export(source, "edits to attend", "edits to attend")
