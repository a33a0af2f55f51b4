"""Many mixed requests at once against `vllm serve`: `python -m tools.soak [REQUESTS] [WAVES]`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.error import HTTPError

from tests.support.server import CHAT_MODEL, serve


def mixed_requests(count, seed=0):
    """Greedy and seeded, chat and completion, with shared prefixes, cancellations and one overlong."""
    random = Random(seed)
    shared = [random.randrange(100, 20_000) for _ in range(64)]
    for number in range(count - 1):
        body = {"max_tokens": random.randint(1, 6), "temperature": random.choice([0, 0.8]), "seed": number}
        own = [random.randrange(100, 20_000) for _ in range(random.randint(1, 24))]
        if number % 5 == 4:
            yield "/v1/completions", {"prompt": own, "stream": True, "max_tokens": 200, "ignore_eos": True}
        elif number % 5 == 3:
            yield (
                "/v1/chat/completions",
                body | {"messages": [{"role": "user", "content": f"Is {own[0]} even?"}]},
            )
        else:
            yield "/v1/completions", body | {"prompt": shared[: random.choice([0, 20, 64])] + own}
    yield "/v1/completions", {"prompt": shared * 5}


def answer(server, path, body):
    try:
        if body.get("stream"):
            with server.open(path, **body) as response:  # closing it cancels the request
                return "cancelled" if response.readline().startswith(b"data:") else "no stream"
        (choice,) = server.post(path, return_token_ids=True, **body)["choices"]
        return choice["token_ids"]
    except HTTPError as refusal:
        return f"status {refusal.code}"


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: answer(server, *request), requests))


def assert_same_as_alone(server, requests, answers):
    assert answers[-1] == "status 400"
    assert answers.count("cancelled") == sum("stream" in body for _, body in requests)
    for (path, body), together in zip(requests[:-1], answers, strict=False):
        if "stream" not in body:
            assert isinstance(together, list)
            assert answer(server, path, body) == together, body


def main(count=500, waves=4):
    with serve(CHAT_MODEL, "--max-num-batched-tokens=256") as server:
        print(f"Resident at the start: {server.resident_mib()} MiB", flush=True)
        for wave in range(waves):
            answers = together(server, requests := list(mixed_requests(count, wave)))
            print(
                f"Resident after wave {wave + 1} of {count} requests: {server.resident_mib()} MiB", flush=True
            )
        assert_same_as_alone(server, requests, answers)
        print("The last wave's answers match the same requests sent alone.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
