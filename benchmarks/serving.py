"""`dunnock serve` beside the library, in turns on one machine, and under a mixed load.

The server is a process of its own, and shares the cores with the clients, as on a laptop. Rates
are new tokens over the whole time of a call, prompt included. By default the load runs on a tiny
random model, with a cache so small that it is full after the warm-up, so later growth is a leak.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
from commands import say

import dunnock

_WORDS = "the ferry leaves north pier at seven unless fog has closed a channel and then it waits"
_CLIENTS, _LOAD_CLIENTS = 16, 32
_REST_SECONDS = 0.05  # the other side's threads spin for a while after their last step
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_MIX: list[dict[str, Any]] = [
    *([{}] * 4),
    {"temperature": 0, "stop": [" the"]},
    {"n": 3},
    {"beams": 3},
    {"rank": "mbr", "samples": 3},
    {"explain": True},
    {"min_p": 0.05, "dry": 0.8, "repetition_penalty": 1.1},
    {"regex": "[a-z ]+"},
    {"json_schema": _SCHEMA},
    {"draft": "lookup"},
    {"temperature": -1},
    {"n": 1000},
]


def _prompt(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(_WORDS.split(), k=words))


@contextlib.contextmanager
def _server(*arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "dunnock", "serve", *map(str, arguments)]
    with subprocess.Popen([*command, "--port", "0", "--quiet"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline().decode()):
                sys.exit("The server did not start.")
            yield line.split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()


async def _streamed(client: httpx.AsyncClient, prompt: str, options: dict[str, Any]) -> str:
    body, texts = {"prompt": prompt, "stream": True, **options}, []
    async with client.stream("POST", "/v1/completions", json=body) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                texts.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
    return "".join(texts)


async def _timed(work: Callable[[], Awaitable[list[str]]]) -> tuple[float, list[str]]:
    await asyncio.sleep(_REST_SECONDS)
    started = time.perf_counter()
    texts = await work()
    return time.perf_counter() - started, texts


async def _contest(
    model: dunnock.Model, client: httpx.AsyncClient, count: int, tokens: int, rounds: int
) -> str:
    """Each round has new prompts, which neither side has in its cache. The first is not counted."""
    chance, prompts = random.Random(count), []
    options = {"max_tokens": tokens, "ignore_eos": True}

    async def library() -> list[str]:
        if count == 1:
            return [model.generate(prompts[0], seed=0, **options).text]
        return [each.text for each in model.batch(prompts, seed=0, **options)]

    async def server() -> list[str]:
        streams = [_streamed(client, p, options | {"seed": n}) for n, p in enumerate(prompts)]
        return await asyncio.gather(*streams)

    pairs = []
    for turn in range(rounds + 1):
        prompts[:] = [_prompt(chance, 12) for _ in range(count)]
        found = {side: await _timed(side) for side in (library, server)[:: (-1) ** turn]}
        assert found[library][1] == found[server][1], "the two sides wrote different texts"
        pairs.append([count * tokens / found[side][0] for side in (library, server)])
    own, served = (statistics.median(rates) for rates in zip(*pairs[1:], strict=True))
    ratios = [served / own for own, served in pairs[1:]]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{own:,.0f} | {served:,.0f} | {statistics.median(ratios):.2f} ({spread})"


def _mixed(chance: random.Random) -> tuple[str, dict[str, Any]]:
    body = {"max_tokens": chance.randint(1, 16), "stream": chance.random() < 0.5}
    body |= chance.choice(_MIX)
    prompt, has_logprobs = _prompt(chance, chance.randint(1, 10)), chance.random() < 0.2
    if chance.random() < 0.5:
        messages = [{"role": "user", "content": prompt}]
        return "/v1/chat/completions", body | {"messages": messages, "logprobs": has_logprobs}
    scoring = {"logprobs": 2, "echo": True} if has_logprobs else {}
    return "/v1/completions", body | {"prompt": prompt} | scoring


async def _outcome(client: httpx.AsyncClient, number: int) -> str:
    chance = random.Random(number)
    route, body = _mixed(chance)
    patience = None
    if number % 10 == 0:  # it leaves at any stage: unread, queued, prefilling or decoding
        body, patience = body | {"max_tokens": 2000, "ignore_eos": True}, chance.random() ** 2 / 2
    try:
        async with asyncio.timeout(patience):
            response = await client.post(route, json=body)
    except TimeoutError:
        return "hung up"
    except httpx.TransportError:
        return "broken"
    if response.is_server_error or '"server_error"' in response.text:
        return "5xx"
    if response.is_success and body["stream"] and not response.text.endswith("[DONE]\n\n"):
        return "broken"
    return f"{response.status_code // 100}xx"


async def _load(url: str, server: psutil.Process, requests: int) -> None:
    numbers, megabytes = iter(range(requests)), []
    outcomes: collections.Counter[str] = collections.Counter()

    async def ask_away() -> None:
        async with _client(url) as client:
            for number in numbers:
                outcomes.update([await _outcome(client, number)])
                if (done := outcomes.total()) * 10 // requests > len(megabytes):
                    megabytes.append(server.memory_info().rss / 2**20)
                    say(f"{done} of {requests} requests")

    started = time.perf_counter()
    await asyncio.gather(*(ask_away() for _ in range(_LOAD_CLIENTS)))
    seconds = time.perf_counter() - started
    await asyncio.sleep(1)
    async with _client(url) as client:
        lines = (await client.get("/metrics")).text.splitlines()
    (left,) = (float(line.split()[1]) for line in lines if line.startswith("dunnock_open_req"))
    kinds = "2xx", "4xx", "hung up", "5xx", "broken"
    print(f"\n| Requests | Seconds | {' | '.join(kinds)} | Left open | MB, after each tenth |")
    print("|---" * 9 + "|")
    cells = [requests, round(seconds), *(outcomes[kind] for kind in kinds), round(left)]
    print("|", " | ".join(map(str, cells)), "|", ", ".join(f"{mb:.0f}" for mb in megabytes), "|")


def _client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, verify=False)


async def _speed(url: str, arguments: argparse.Namespace) -> None:
    model = dunnock.load(arguments.model, bits=arguments.bits)
    tokens, rounds = (8, 1) if arguments.tiny else (arguments.tokens, arguments.rounds)
    print("| Work | Library, tokens/s | Server, tokens/s | Ratio | Target |\n" + "|---" * 5 + "|")
    async with _client(url) as client:
        for work, count, target in (
            ("One streamed request, against `generate`", 1, 0.9),
            (f"{_CLIENTS} streaming clients, against `batch`", _CLIENTS, 0.8),
        ):
            cells = await _contest(model, client, count, tokens, rounds)
            print(f"| {work} | {cells} | {target} |", flush=True)


@contextlib.contextmanager
def _for_the_load(source: str | None) -> Iterator[list[str]]:
    if source:
        yield [source]
        return
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.models import save_random

    with tempfile.TemporaryDirectory() as folder:
        save_random(folder)
        yield [folder, "--tokenizer", "bytes", "--cache-mb", "4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load-model", help="For the load, as stored and with the usual cache.")
    parser.add_argument("--bits", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="Of each text, in the speed rows.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--only", choices=("speed", "load"))
    parser.add_argument("--tiny", action="store_true", help="Only show that it runs.")
    arguments = parser.parse_args()
    if arguments.only != "load":
        with _server(arguments.model, "--bits", arguments.bits) as (url, _):
            asyncio.run(_speed(url, arguments))
    if arguments.only != "speed":
        with _for_the_load(arguments.load_model) as flags, _server(*flags) as (url, process):
            asyncio.run(_load(url, process, 40 if arguments.tiny else arguments.requests))


if __name__ == "__main__":
    main()
