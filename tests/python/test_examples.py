"""The PyTorch programs in examples/ run, and learn."""

import re
import runpy
import sys

import pytest
import tokenizers
import transformers

from programs import ROOT


def printed_by(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def assert_falls(printed):
    first, *_, last = map(
        float, re.findall(r"^(?:step|epoch) \d+: \D+([\d.]+|nan|inf)", printed, re.MULTILINE)
    )
    assert last < first / 2, printed


@pytest.mark.parametrize(
    "name",
    [
        "checkpointed_pyramid",
        "gan",
        "language_model",
        "monotonic_integral",
        "path_length_penalty",
        "point_sampling",
    ],
)
def test_example_learns(name, capsys):
    assert_falls(printed_by(name, capsys))


def test_lightning_example_learns_and_names_a_bad_label(capsys):
    printed = printed_by("lightning_unet", capsys)
    assert_falls(printed)
    assert re.search(r"lightning_unet.py:\d+: .*255 at index \[2,5,7\]", printed), printed


def test_the_gan_script_learns_compiled(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gan_script.py", "--iterations", "250"])
    printed = printed_by("gan_script", capsys)
    assert_falls(printed)
    assert int(re.search(r"251 calls, (\d+) compiled", printed)[1]) > 240, printed


def save_tiny_gpt2(folder):
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *sorted(letters)])}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_lora_script_learns_compiled(capsys, monkeypatch, tmp_path):
    """On a tiny model in a folder, so that it downloads nothing."""
    save_tiny_gpt2(tmp_path)
    options = f"--model {tmp_path} --length 32 --steps 20 --rate 0.02 --save {tmp_path / 'adapter'}"
    monkeypatch.setattr(sys, "argv", ["fine_tune_lora.py", *options.split()])
    printed = printed_by("fine_tune_lora", capsys)
    before, after = map(float, re.findall(r"perplexity ([\d.]+)", printed))
    assert after < before / 2, printed
    assert int(re.search(r"48 calls, (\d+) compiled", printed)[1]) > 44, printed
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
