"""Trains `model.py` on made-up stories, in about a minute on a CPU, and saves `echo.pt`.

    python train.py
    dunnock run echo.pt --code model.py -p "A wren found six seeds by the gate." -t 0 --stop .

Each story's second sentence repeats words from its first, so the model must learn to look back.
Nothing here imports Dunnock: the checkpoint is what any training script would save.
"""

import argparse
import random

import torch
from model import Echo
from torch.nn import functional as F

BIRDS = ["wren", "robin", "dunnock", "finch", "thrush", "magpie", "lark", "jay"]
COUNTS = ["two", "three", "four", "five", "six", "nine"]
FOODS = ["seeds", "worms", "berries", "crumbs", "moths", "acorns"]
PLACES = ["gate", "hedge", "pond", "barn", "wall", "oak"]


def story():
    bird, count, food, place = map(random.choice, (BIRDS, COUNTS, FOODS, PLACES))
    return (
        f"A {bird} found {count} {food} by the {place}. "
        f"The {bird} ate all {count} {food} and left the {place}.\n"
    )


def train(steps):
    text = "".join(story() for _ in range(5000))
    stoi = {character: index for index, character in enumerate(sorted(set(text)))}
    config = {"vocab_size": len(stoi), "context": 96, "width": 64, "heads": 4, "layers": 2}
    windows = torch.tensor([stoi[each] for each in text]).unfold(0, config["context"] + 1, 1)

    model = Echo(**config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (16,))]
        loss = F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0 or step in (1, steps):
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)

    # With its settings and its characters in the file, Dunnock has nothing to guess.
    return {"model": model.state_dict(), "config": config, "stoi": stoi, "step": steps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    random.seed(0)
    torch.manual_seed(0)
    torch.save(train(parser.parse_args().steps), "echo.pt")
