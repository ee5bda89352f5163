"""Writes without the letter e, by a processor of your own, and shows what that cost at each step.

Run it with `python own_processor.py`.
"""

import numpy as np

import dunnock

model = dunnock.load("HuggingFaceTB/SmolLM2-135M-Instruct")
vocabulary = range(model.logits([0]).shape[1])
has_e = np.array(["e" in model.tokenizer.decode([token]).lower() for token in vocabulary])


def without_e(ids, logits):
    return np.where(has_e, -np.inf, logits)


prompt = "A small brown bird"
answer = model.generate(
    prompt, processors=[without_e], explain=True, stop=[".", "\n"], max_tokens=24, seed=1
)
print(repr(prompt + answer.text))

for step in answer.steps:
    favourite = max(step.alternatives, key=lambda each: each.logprob)
    if favourite.removed_by == "processors":
        chance = np.exp(favourite.logprob)
        print(f"wrote {step.chosen.text!r}, but wanted {favourite.text!r} ({chance:.0%})")
