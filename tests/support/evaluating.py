"""Texts, tokenizers and brute-force figures for the tests of `dunnock eval`."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

from support import models

_SENTENCE = "the ferry leaves north pier at seven and gulls follow it 1234567 café 東京 🙂 don't"
_WORDS = _SENTENCE.split()
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def prose(words, seed=0):
    chance = random.Random(seed)
    gaps = [" "] * 8 + [", ", ".\n", "\n\n", "  "]
    return "".join(chance.choice(_WORDS) + chance.choice(gaps) for _ in range(words))


def trained_tokenizer(kind):
    """GPT-2's manner adds nothing to a text. Llama's adds a start token and a space."""
    library, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), list("?:QA\nusermbg")
    if kind == "gpt2":
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        library.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        library.decoder = decoders.Sequence(
            [decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 80,
        special_tokens=["<s>", "</s>", "<turn>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    library.train_from_iterator([prose(40, seed) for seed in range(20)], trainer)
    if kind == "llama":
        library.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return library


def save_with_tokenizer(folder, kind, context=48):
    """Gives the model and the tokenizer as transformers has them."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained_tokenizer(kind), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": context}
    return models.save_random(folder, **sizes, bos_token_id=0, eos_token_id=1), tokenizer


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def logits_one_by_one(logits_of, ids, window, stride):
    """Those that predict each id but the first, every one from a run of its own."""
    rows = []
    for place in range(1, len(ids)):
        strides = max(-(-(place - window) // stride), 0)
        last = min(window + strides * stride, len(ids) - 1)  # that its window scores
        rows.append(logits_of(ids[max(last - window, 0) : place])[-1])
    return np.array(rows)


def nats(logits, ids):
    return -log_softmax(logits)[np.arange(len(logits)), ids[1:]].sum()


TASKS = ["local_choice", "local_rolling", "local_generation"]


def save_tasks(folder):
    """One task of each kind for lm-evaluation-harness, over one file."""
    rows = [
        {
            "question": prose(2 + n, n).strip(),
            "choices": [prose(1 + k, 10 * n + k).strip() for k in range(3)],
            "label": n % 3,
            "text": prose(3 + 20 * n, n),
        }
        for n in range(6)
    ]
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "Q: {{question}}\nA:",
    }
    choice = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    generation = {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
    }
    metrics = ["acc", "acc_norm"], ["byte_perplexity", "bits_per_byte"], ["exact_match"]
    for name, own, names in zip(TASKS, (choice, rolling, generation), metrics, strict=True):
        listed = {"task": name, "metric_list": [{"metric": each} for each in names]}
        (folder / f"{name}.yaml").write_text(json.dumps(common | own | listed))
    return folder


# Without PyTorch, and without a look through the thousands of tasks that come with the harness.
_COMMAND = """
import functools, json, sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
absent = "torch", "transformers"
PathFinder.find_spec = lambda name, *more: None if name in absent else find(name, *more)
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
from dunnock.cli.main import main
status = max(main(["eval", *words]) for words in json.loads(sys.argv[1]))
sys.exit(status or "torch" in sys.modules)
"""


def without_pytorch(commands, folder):
    """Runs these arguments of `dunnock eval` in one new process, offline. All must succeed."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / ".datasets")}
    done = subprocess.run(
        [sys.executable, "-c", _COMMAND, json.dumps(commands)],
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | offline,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done
