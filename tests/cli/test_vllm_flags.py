"""vLLM's command lines, from the words typed to the engine's settings."""

import logging
import shlex

import pytest

from vlm import LoadError
from vlm.config import engine_config
from vlm.engine.engine import Engine
from vlm_api.cli import main, vllm_flags
from vlm_api.cli.dispatch import parse
from vlm_api.cli.flags import client_policy, engine_options


def flags_of(line):
    return parse(["serve", *shlex.split(line)])[1]


def config_of(line):
    """All that `vlm serve` checks before it loads the model."""
    flags = flags_of(line)
    return Engine(engine_config(flags.model, engine_options(flags)), client_policy(flags)).config


# From vllm-project/recipes, and for Kimi-VL from its publisher's README.
RECIPES = [
    (
        "Qwen/Qwen2.5-VL-72B-Instruct --host 0.0.0.0 --port 8000 --tensor-parallel-size 4 "
        """--mm-encoder-tp-mode data --limit-mm-per-prompt '{"image":2,"video":0}'""",
        {"tensor_parallel": 4, "media_limits": {"max_images": 2, "max_videos": 0}},
    ),
    (
        "Qwen/Qwen3-VL-235B-A22B-Instruct --tensor-parallel-size 8 --limit-mm-per-prompt.video 0 "
        "--mm-encoder-tp-mode data --mm-processor-cache-type shm --async-scheduling "
        "--gpu-memory-utilization 0.95",
        {"media_limits": {"max_videos": 0}, "memory_share": 0.95},
    ),
    (
        "Qwen/Qwen3-VL-235B-A22B-Instruct --tensor-parallel-size 8 --mm-encoder-tp-mode data "
        "--quantization fp8 --mm-processor-cache-type shm --async-scheduling",
        {"quantization": "fp8"},
    ),
    (
        "Qwen/Qwen3.6-35B-A3B --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser "
        """qwen3 --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
        {"max_model_len": 262144, "draft_model": "nextn"},
    ),
    (
        "google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 32768 "
        "--gpu-memory-utilization 0.90",
        {"tensor_parallel": 2, "memory_share": 0.9},
    ),
    (
        "google/gemma-4-31B-it --max-model-len 8192 --limit-mm-per-prompt image=4,audio=1",
        {"media_limits": {"max_images": 4, "max_recordings": 1}},
    ),
    (
        "google/gemma-4-31B-it --max-model-len 16384 --enable-auto-tool-choice "
        "--reasoning-parser gemma4 --tool-call-parser gemma4",
        {"max_model_len": 16384},
    ),
    (
        "moonshotai/Kimi-VL-A3B-Thinking-2506 --served-model-name kimi-vl-thinking-2506 "
        "--trust-remote-code --tensor-parallel-size 1 --max-num-batched-tokens 32768 "
        "--max-model-len 32768 --limit-mm-per-prompt image=64",
        {"served_model_name": "kimi-vl-thinking-2506", "media_limits": {"max_images": 64}},
    ),
    (
        "zai-org/GLM-OCR --speculative-config.method mtp "
        "--speculative-config.num_speculative_tokens 1",
        {"draft_model": "nextn"},
    ),
    (
        "deepseek-ai/DeepSeek-OCR --logits_processors "
        "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor "
        "--no-enable-prefix-caching --mm-processor-cache-gb 0",
        {"no_prefix_cache": True},
    ),
    (  # less its --enable-expert-parallel
        "zai-org/GLM-4.5V-FP8 --tensor-parallel-size 4 --tool-call-parser glm45 "
        "--reasoning-parser glm45 --enable-auto-tool-choice --allowed-local-media-path / "
        "--mm-encoder-tp-mode data --mm_processor_cache_type shm",
        {"tensor_parallel": 4},
    ),
]
SPELLINGS = [
    ("m -tp 2 --max-num-seqs=7 --dtype half", {"max_running": 7, "dtype": "float16"}),
    ("m --max-model-len 32k", {"max_model_len": 32000}),
    ("m --max_model_len 32K", {"max_model_len": 32768}),
    ("m --max-model-len -1 -dp 1 -O3 -q awq_marlin", {"max_model_len": None, "quantization": None}),
    ("m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
    (
        """m --lora a=./a --lora-modules b=./b '{"name": "c", "path": "./c"}'""",
        {"lora": {"a": "./a", "b": "./b", "c": "./c"}},
    ),
    ("m -sc.method eagle3 -sc.model acme/head", {"draft_model": "acme/head"}),
    (
        "m --limit-mm-per-prompt image=0 audio=1",
        {"media_limits": {"max_images": 0, "max_recordings": 1}},
    ),
    (
        """m --mm-processor-kwargs '{"max_pixels": 9000, "videos_kwargs": {"size": {"a": 1}}}' """
        "--media-io-kwargs.video.num_frames -1 "
        "--default-chat-template-kwargs.enable_thinking false",
        {
            "overrides": {"image_processor": {}, "video_processor": {"size": {"a": 1}}},
            "request_defaults": {
                "mm_processor_kwargs": {"max_pixels": 9000},
                "media_io_kwargs": {"video": {"num_frames": -1}},
                "chat_template_kwargs": {"enable_thinking": False},
            },
        },
    ),
    (
        """m --rope-scaling '{"factor": 3}' --hf-overrides '{"rope_theta": 5}'""",
        {"overrides": {"config": {"rope_scaling": {"factor": 3}, "rope_theta": 5}}},
    ),
    (
        "m --no-enable-prefix-caching --load-format dummy",
        {"no_prefix_cache": True, "random_weights": True},
    ),
]


@pytest.mark.parametrize(("line", "settings"), RECIPES + SPELLINGS)
def test_a_command_line_becomes_our_settings(line, settings):
    config = config_of(line)
    assert config.model == line.split()[0]
    assert {name: getattr(config, name) for name in settings} == settings


def test_flags_without_effect_are_named_in_one_line(caplog):
    caplog.set_level(logging.INFO, "vlm")
    words = "-sc.method mtp -sc.num_speculative_tokens 2 --mm-processor-kwargs.use_fast true"
    vllm_flags.report(flags_of(f"m -tp 2 --trust-remote-code {words}"))
    (line,) = caplog.messages
    assert line.endswith(
        ": --trust-remote-code, --speculative-config.num_speculative_tokens, "
        "--mm-processor-kwargs.use_fast; a checkpoint's own code is never run"
    )


def test_the_parallel_flags_in_both_spellings():
    ours = "--tensor-parallel 2 --pipeline-parallel 3 --data-parallel 4 --expert-parallel"
    config = config_of("m -tp 2 --pipeline-parallel-size 3 -dp 4 -ep --enable-dbo")
    assert config == config_of(f"m {ours} --overlap-experts") and config.layout.flags == ours
    assert config.overlap_experts


def test_vllms_key_does_not_pass_for_ours(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.delenv("VLM_API_KEY", raising=False)
    vllm_flags.report(flags_of("m"))
    assert "the server has no key" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-dcp 2", "-dcp: context parallelism is not built yet"),
        ("--enable-eplb", "experts are not moved between ranks"),
        ("--nnodes 2", "run one command with --ray ADDRESS"),
        ("--gpu-memory-utilization 90", "above 0, and at most 1"),
        ("--gpu-memory-utilization most", "cannot read 'most'"),
        ("--limit-mm-per-prompt pictures=1", "not pictures"),
        ("--mm-processor-kwargs {max_pixels:1}", "is not JSON"),
        ("--logits-processors mine:Own", "plug-ins cannot run here"),
        ("-q bitsandbytes", "give int4"),
        ("-sc.method medusa", "its method must be ngram"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_refusal_names_the_flag(words, message, capsys):
    with pytest.raises(SystemExit):
        flags_of(f"m {words}")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a --model b", "two models are named"),
        ("--api-key secret m", "--api-key takes all the words that follow it"),
        ("--served-model-name a m", "put the model before it"),
        ("m --dtype int8", "dtype"),
        ("m --max-memory 120%", "at most 100%"),
        ("m --media-io-kwargs.video.speed 2", "request_defaults: .*speed"),
        ("m --request-defaults.tools []", "cannot set tools"),
        ("m --chat-template ./absent.jinja", "cannot read the chat template"),
        ("m --config ./absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_a_bad_value_is_refused_before_loading(line, message):
    with pytest.raises(LoadError, match=message):
        config_of(line)


def test_the_command_line_wins_over_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: filed\nport: 1\ntensor_parallel_size: 4\nmax-model-len: 8k\nno-ui: true\n"
        "enforce-eager: false\nlora-modules: [a=./a, b=./b]\nallow-origin: ['*']\n"
        "limit-mm-per-prompt: {image: 1, video: 1}\n"
    )
    line = f"--port 2 --config {tmp_path}/c.yaml -tp 2 --limit-mm-per-prompt.video 0"
    flags, config = flags_of(f"{line} --allow-origin http://a"), config_of(line)
    assert (flags.port, flags.no_ui, flags.allow_origin) == (2, True, ["http://a"])
    assert (config.model, config.tensor_parallel, config.max_model_len) == ("filed", 2, 8000)
    assert config.media_limits == {"max_images": 1, "max_videos": 0}
    assert list(config.lora) == ["a", "b"]
    assert flags_of(f"typed {line}").model == "typed"


def test_several_names_and_keys(tmp_path):
    (tmp_path / "c.yaml").write_text("served-model-name: [a, b]\napi-key: one\n")
    for line in ("m --served-model-name a b a --api-key one", f"--config {tmp_path}/c.yaml m"):
        flags = flags_of(line)
        assert (flags.model, flags.served_model_name, flags.aliases) == ("m", "a", ["b"])
        assert flags.api_key == ["one"]
    flags = flags_of(f"{line} --served-model-name c --api-key old --api-key two three")
    assert (flags.served_model_name, flags.aliases, flags.api_key) == ("c", [], ["two", "three"])


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("--api-key k --served-model-name a --model m", "m"),
        ("--api-key old --api-key k --served-model-name a", None),
        ("--api-key=k --served-model-name=a m", "m"),
    ],
)
def test_one_name_and_one_key_may_go_before_the_model(line, model):
    flags = flags_of(line)
    assert (flags.model, flags.api_key) == (model, ["k"])
    assert (flags.served_model_name, flags.aliases) == ("a", [])


@pytest.mark.parametrize("listed", ["[]", "[k, null]", "[k, yes]"])
def test_a_config_files_list_of_keys_holds_only_words(listed, tmp_path):
    (tmp_path / "c.yaml").write_text(f"api-key: {listed}")
    with pytest.raises(LoadError, match="--api-key must list one word or more"):
        flags_of(f"m --config {tmp_path}/c.yaml")


def test_an_adapter_may_have_none_of_the_models_names(capsys):
    assert main(["serve", "m", "--served-model-name", "a", "b", "--lora", "b=./b"]) == 1
    assert "the adapter 'b' has the model's own name" in capsys.readouterr().err


def test_our_help_lists_only_our_flags(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    assert "--dtype" in text and "--max-num-seqs" not in text


def test_the_docs_name_every_flag_of_the_table(request):
    page = (request.config.rootpath / "docs/migrating.md").read_text()
    names = [name for flag in vllm_flags.TABLE for name in flag.names.split()]
    assert [name for name in names if f"`{name}`" not in page and f"`{name} " not in page] == []
