"""Draws several sentences from one prefill, and ranks them by a function of your own.

Run it with `python own_ranking.py`.
"""

import dunnock

WANTED = ["bird", "tree", "sun", "bee", "flower", "color"]


def wanted_in(text):
    return [word for word in WANTED if word in text.lower()]


def by_wanted_words(prompt, completions):
    """One sort key each, highest best. The model's own score breaks ties."""
    return [(len(wanted_in(each.text)), each.score) for each in completions]


model = dunnock.load("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = "The garden in spring is full of"
for each in model.candidates(
    prompt, samples=8, rank=by_wanted_words, stop=[".", "\n"], max_tokens=32, seed=1
):
    print(f"{len(wanted_in(each.text))} {each.score:6.1f}  {prompt}{each.text}")
