"""Finding the checkpoint, and its tokenizer."""

import os
import pickle

import pytest
import tiktoken
import torch

import dunnock
from dunnock.text import read_tokenizer
from dunnock.tools.locate import locate
from support.originals import (
    NANOGPT,
    Original,
    nanogpt,
    save_meta,
    save_nanochat,
    save_nanogpt,
    tiny_nanogpt,
)

CHARACTERS = [chr(code) for code in range(10, 266)]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")


def found(source):
    return dunnock.load(source, "bytes").info.file


@pytest.mark.parametrize(
    "names",
    [
        ["run/step_9.pt", "run/step_10.pt"],
        ["out/checkpoint-900/model.pt", "out/checkpoint-1000/model.pt"],
        ["epoch_2_step_900.pth", "epoch_10_step_5.pth"],
        ["ckpt_loss2.31_iter500.pt", "ckpt_loss1.47_iter5000.pt"],
        ["tokyo_optimized_900.pt", "tokyo_optimized_1000.pt"],
    ],
)
def test_numbers_decide_within_a_run_whatever_the_files_times(tmp_path, names):
    older, newer = (save_nanogpt(tmp_path / name) for name in names)
    os.utime(newer, (1, 1))
    assert found(tmp_path) == str(newer)
    assert found(older) == str(older)


def test_times_decide_between_runs_and_other_files_are_passed_over(tmp_path):
    os.utime(save_nanogpt(tmp_path / "out-10/ckpt.pt"), (1, 1))
    wanted = save_nanogpt(tmp_path / "out-2/ckpt.pt")
    os.utime(wanted, (2, 2))
    (tmp_path / "env").mkdir()
    for name in (
        "out-2/optim_000100_rank0.pt",
        "train.bin",
        "token_bytes.pt",
        "env/pyvenv.cfg",
        "env/x.pth",
        ".ckpt.pt",
    ):
        (tmp_path / name).write_bytes(b"\0" * 99)
    torch.save(torch.arange(9), tmp_path / "train.pt")
    assert found(tmp_path) == str(wanted)
    with pytest.raises(dunnock.DunnockError, match="No file's name has a step"):
        locate(str(tmp_path), None, None, 10)


def test_source_tag_and_step(tmp_path, monkeypatch):
    for folder, step in [
        ("base/d4", 5),
        ("base/d4", 70),
        ("base/d20", 3),
        ("base/d20", 10),
        ("chatsft/d4", 2),
    ]:
        save_nanochat(tmp_path / folder.replace("/", "_checkpoints/"), tiny_nanogpt(), step)
    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path))
    cases = {
        (str(tmp_path), None, None, None): "base_checkpoints/d20/model_000010.pt",
        (str(tmp_path), None, None, 3): "base_checkpoints/d20/model_000003.pt",
        (None, "base", None, None): "base_checkpoints/d20/model_000010.pt",
        (None, None, "d4", None): "base_checkpoints/d4/model_000070.pt",
        (None, None, "d4", 5): "base_checkpoints/d4/model_000005.pt",
        (str(tmp_path / "base_checkpoints"), None, "d4", 5): "base_checkpoints/d4/model_000005.pt",
        (None, "sft", None, None): "chatsft_checkpoints/d4/model_000002.pt",
    }
    for arguments, name in cases.items():
        assert found(locate(*arguments)) == str(tmp_path / name)
    errors = {
        (None, "rl", None, None): "no .*chatrl_checkpoints",
        (None, "best", None, None): "base, mid, sft, rl",
        (None, None, "d8", None): "no model 'd8'. It has d20, d4",
        (None, None, "d20", 5): "step 5. Its steps are 3, 10",
        ("absent.pt", None, None, 5): "choose within a folder",
    }
    for arguments, cause in errors.items():
        with pytest.raises(dunnock.DunnockError, match=cause):
            locate(*arguments)


def test_a_nanochat_step_without_its_meta_file(tmp_path, caplog):
    folder = tmp_path / "base_checkpoints/d2"
    for step in (1, 2):
        save_nanochat(folder, tiny_nanogpt(), step)
    (folder / "meta_000002.json").unlink()
    with pytest.raises(dunnock.DunnockError, match=r"meta_000002.json is missing.*still writing"):
        found(tmp_path)
    (folder / "meta_000001.json").unlink()
    info = dunnock.load(tmp_path, "bytes", settings={"n_head": 3}).info
    assert (info.family, info.step) == ("nanochat-MoE", 2)
    assert "meta_000002.json is missing" in caplog.text


def test_a_link_finds_its_targets_companions(tmp_path):
    save_nanochat(tmp_path / "a/b/c/d/e", tiny_nanogpt())
    save_nanogpt(tmp_path / "a/b/c/d/ckpt.pt")
    save_meta(tmp_path / "a/b/c/d/meta.pkl", CHARACTERS)
    (tmp_path / "first.pt").symlink_to("a/b/c/d/ckpt.pt")
    (tmp_path / "second.pt").symlink_to("a/b/c/d/e/model_000001.pt")
    assert dunnock.load(tmp_path / "first.pt").tokenizer.encode("\n") == [0]
    assert dunnock.load(tmp_path / "second.pt", "bytes").info.step == 1


def test_settings_beside_the_weights_in_the_file_or_the_folder(tmp_path):
    torch.save({"model": tiny_nanogpt().state, "n_head": 3}, tmp_path / "first.pt")
    torch.save(tiny_nanogpt().state, tmp_path / "second.pt")
    (tmp_path / "config.json").write_text('{"n_head": 2}')
    heads = [
        dunnock.load(tmp_path / f"{n}.pt", "bytes").info.settings["n_head"]
        for n in ("first", "second")
    ]
    assert heads == [3, 2]


def test_the_datasets_own_table_is_taken(tmp_path):
    save_meta(tmp_path / "data/another/meta.pkl", CHARACTERS[::-1])
    save_meta(tmp_path / "data/mine/meta.pkl", CHARACTERS)
    save_nanogpt(tmp_path / "out/ckpt.pt", config={"dataset": "mine"})
    assert dunnock.load(tmp_path / "out").tokenizer.encode("\nA") == [0, 55]


def test_the_wrong_table_is_never_picked_up(tmp_path, gpt2_folder):
    wide = Original(nanogpt, **NANOGPT | {"vocab_size": 50257, "n_embd": 3})
    path = save_nanogpt(tmp_path / "out/ckpt.pt", wide)
    save_meta(tmp_path / "data/chars/meta.pkl", CHARACTERS[:65])
    assert dunnock.load(path).tokenizer.encode("Hello") == [15496]
    save_meta(tmp_path / "out/meta.pkl", CHARACTERS[:65])
    with pytest.raises(dunnock.DunnockError, match=r"50257 tokens.*meta.pkl has 65.*looked for"):
        dunnock.load(path)
    (tmp_path / "out/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50257}))
    assert dunnock.load(path).tokenizer.size == 50257
    with pytest.raises(dunnock.DunnockError, match=r"256 tokens.*has 65.*--tokenizer"):
        dunnock.load(save_nanogpt(path))


@pytest.mark.parametrize(
    "saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_vocabulary_from_the_training_text(tmp_path, saved):
    path = save_nanogpt(tmp_path / "ckpt.pt", Original(nanogpt, **NANOGPT | {"vocab_size": 6}))
    (tmp_path / "input.txt").write_bytes(saved("béa c\nab\n"))
    assert dunnock.load(path).tokenizer.encode("\n abcé") == [0, 1, 2, 3, 4, 5]
    (tmp_path / "input.txt").write_bytes("ba c\n".encode("utf-8-sig"))  # trained with its mark
    assert dunnock.load(path).tokenizer.encode("\n abc\ufeff") == [0, 1, 2, 3, 4, 5]
    (tmp_path / "input.txt").write_bytes(saved("b c\n"))
    with pytest.raises(dunnock.DunnockError, match=r"input\.txt has 4"):
        dunnock.load(path)


def test_words_with_implied_spaces(tmp_path):
    tokenizer = read_tokenizer(
        save_meta(tmp_path / "meta.pkl", ["<eos>", "the", "cat's", "cat", ".", "\n"])
    )
    assert tokenizer.encode("the  cat's cat.\n") == [1, 2, 3, 4, 5]
    assert (tokenizer.decode([1, 3]), tokenizer.token_id("<eos>")) == ("the cat", 0)
    assert tokenizer.stream([1]).push([3]) == " cat"


def test_a_pickled_tiktoken_encoding(tmp_path):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256, b"abab": 257, b" ab": 258}
    library = tiktoken.Encoding(
        "mine", pat_str=r" ?\p{L}+|\s|.", mergeable_ranks=ranks, special_tokens={"<|bos|>": 259}
    )
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/tokenizer.pkl").write_bytes(pickle.dumps(library))
    folder = save_nanochat(
        tmp_path / "base_checkpoints/d2", Original(nanogpt, **NANOGPT | {"vocab_size": 260})
    )
    for named in (None, "cache"):
        model = dunnock.load(folder, named)
        expected = [259, *library.encode_ordinary("Question: abab é <|bos|>\nAnswer:")]
        assert model.generate("abab é <|bos|>", max_tokens=1).prompt_tokens == expected


@pytest.mark.parametrize("name", ["model-wizard-of-oz.pt", "model-3-of-10.pt"])
def test_a_checkpoint_that_is_named_like_a_shard_is_itself(tmp_path, name):
    path = save_nanogpt(tmp_path / name)
    assert dunnock.load(tmp_path, "bytes").info.file == str(path)
    save_nanogpt(tmp_path / "newer.pt")
    assert dunnock.load(path, "bytes").info.file == str(path)


def test_a_stray_shard_never_runs_its_neighbour(tmp_path):
    save_nanogpt(tmp_path / "other.pt")
    with pytest.raises(dunnock.DunnockError, match="no index beside it"):
        dunnock.load(save_nanogpt(tmp_path / "pytorch_model-00001-of-00002.bin"), "bytes")


def test_training_data_that_pytorch_saved_hides_no_model(tmp_path):
    os.utime(path := save_nanogpt(tmp_path / "model.bin"), (0, 0))
    torch.save({"train": torch.arange(9), "val": torch.arange(9)}, tmp_path / "data.bin")
    assert dunnock.load(tmp_path, "bytes").info.file == str(path)
