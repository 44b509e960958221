"""Times `POST /v1/advice` from outside, with the api and the scorer in processes of their own."""

import http.client
import json
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from .contenders import Rotwatch, create_events, outputs
from .tools import Failed

AGENTS = 32
COMMIT_MS = 100
WARM_UP_STEPS = 5


def waits_ms(binary: str, steps: int) -> list[float]:
    """Every request's time after the warm-up, in order of length."""
    with outputs() as prefix:
        create_events(prefix)
        with (
            Rotwatch(binary, prefix, "score", kafka__commit_ms=str(COMMIT_MS)) as scorer,
            Rotwatch(binary, prefix, "api") as api,
            ThreadPoolExecutor(AGENTS) as pool,
        ):
            scorer.await_ready()
            api.await_ready()
            runs = pool.map(lambda number: agent(api.address, number, steps), range(AGENTS))
            return sorted(wait for waits in runs for wait in waits)


def agent(address: str, number: int, steps: int) -> list[float]:
    pauses, waits = random.Random(number), []
    with closing(http.client.HTTPConnection(address, timeout=70)) as connection:
        for step in range(WARM_UP_STEPS + steps):
            # Without a pause, each request would come just after a commit.
            time.sleep(pauses.uniform(0, 2 * COMMIT_MS / 1000))
            tokens, who = 2000 + 300 * step, {"agent_id": f"agent-{number}"}
            events = [
                who | {"type": "llm_call", "call_id": f"c{step}", "model": "gpt-4o", "input_tokens": tokens},
                who | {"type": "tool_call", "call_id": f"t{step}", "tool": "read", "result_tokens": 300},
            ]
            began = time.monotonic()
            connection.request("POST", "/v1/advice?timeout=60", json.dumps(events).encode())
            answer = connection.getresponse()
            report = json.load(answer)
            waits.append(1000 * (time.monotonic() - began))
            if answer.status != 200 or report["context"]["last_call_id"] != f"c{step}":
                raise Failed(f"the advice for step {step} was {answer.status}: {report}")
    return waits[WARM_UP_STEPS:]


def rank(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1]
