"""The server as a process: a day's traffic in small, keep-alives and signals."""

import contextlib
import http.client
import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

MODEL = "synth:qwen35moe-small:q8_0"
CLIENTS = 8
ROUNDS = 8
REQUESTS = 2000
# The first half of the rounds fills the parked conversations' budget and the allocator's pools.
GROWTH_MIB = 8
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
LAST_EVENT = {
    "/v1/chat/completions": "[DONE]",
    "/v1/completions": "[DONE]",
    "/v1/responses": '"total_tokens"',
    "/v1/messages": "message_stop",
    "/completion": '"stop":true',
}


@contextlib.contextmanager
def sent(server, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, text, {"x-api-key": server.key, **headers})
        yield connection


def fetch(server, path, body=None):
    with sent(server, path, body) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    return float(re.search(rf"^strata_{name} (.+)$", fetch(server, "/metrics")[1], re.MULTILINE)[1])


def wait_until_idle(server):
    deadline = time.monotonic() + 120
    while metric(server, "requests_active") + metric(server, "requests_queued"):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def known_answer(server):
    body = {"prompt": "hello", "n_predict": 4, "temperature": 0, "n_probs": 1, "ignore_eos": True}
    return json.loads(fetch(server, "/completion", body)[1])["completion_probabilities"]


def one_request(server, number, known):
    """Sends the request that `number` selects, checks the reply, and returns its kind."""
    rng = random.Random(number)
    path = rng.choice(list(LAST_EVENT))
    text = str(rng.randrange(10)) * rng.choice([0, 0, 0, 70]) + "".join(rng.choices("ab é😀\n", k=rng.randrange(1, 9)))
    body = {"max_tokens": rng.randrange(1, 5), "stream": rng.random() < 0.5, "seed": number}
    if "completion" in path and "chat" not in path:
        body["prompt"] = text
    else:
        body["input" if "responses" in path else "messages"] = [{"role": "user", "content": text}]

    kind = rng.choices(["plain", "schema", "known", "malformed", "disconnect"], [55, 7, 8, 20, 10])[0]
    if kind == "known":
        assert known_answer(server) == known
    elif kind == "malformed":
        whole = json.dumps(body)
        wrong = json.dumps({**body, rng.choice(["temperature", "stop", "max_tokens", "logit_bias"]): [{}]})
        bad = rng.choice([whole[: rng.randrange(len(whole))], wrong, "[" * 5000, b"\xff\xfe{}", "[]", "{}"])
        status, reply = fetch(server, path, bad)
        assert (status, "error" in json.loads(reply)) == (400, True), reply
    elif kind == "disconnect":
        endless = {**body, "max_tokens": -1, "ignore_eos": True}
        if rng.random() < 0.2:
            with sent(server, path, "{", **{"Content-Length": "99"}):
                return kind
        with sent(server, path, endless) as connection:
            if body["stream"]:
                with connection.getresponse() as response:
                    assert response.readline()
    else:
        status, reply = fetch(server, path, {**body, "json_schema": SCHEMA if kind == "schema" else None})
        assert status == 200, reply
        if body["stream"]:
            assert LAST_EVENT[path] in reply.strip().splitlines()[-1], reply
        else:
            assert {"usage", "timings"} & json.loads(reply).keys(), reply
    return kind


def test_mixed_requests_are_all_answered_and_leave_memory_flat(serve):
    options = ["--parallel", "4", "--max-context", "512", "--park-mib", "16", "--device", "cpu", "--threads", "1"]
    with serve(MODEL, *options) as server, ThreadPoolExecutor(CLIENTS) as clients:
        known, kinds, resident = known_answer(server), Counter(), []
        for first in range(ROUNDS):
            kinds.update(clients.map(lambda number: one_request(server, number, known), range(first, REQUESTS, ROUNDS)))
            wait_until_idle(server)
            resident.append(round(metric(server, "resident_bytes") / 2**20, 1))
        print(f"{dict(kinds)}; resident MiB after each round: {resident}")
        assert max(resident[ROUNDS // 2 :]) - max(resident[: ROUNDS // 2]) < GROWTH_MIB


def test_a_waiting_stream_gets_keep_alives_and_sigterm_lets_it_finish(serve):
    body = {"prompt": "a", "ignore_eos": True, "stream": True}
    with serve(MODEL, "--max-context", "200000", "--device", "cpu", "--threads", "1") as server:
        with sent(server, "/completion", body) as busy, busy.getresponse() as endless:
            assert endless.readline().startswith(b"data: ")
            with sent(server, "/completion", {**body, "n_predict": 5}) as queued, queued.getresponse() as waiting:
                assert waiting.readline() == b": keep-alive\n"
                server.process.terminate()
                endless.close()
                busy.close()
                assert b'"stop_type":"limit"' in waiting.read()
        assert server.process.wait(120) == 0


def test_a_conversation_outlives_a_restart(serve, tmp_path):
    body = {"prompt": list(range(300)), "n_predict": 4, "temperature": 0, "n_probs": 2, "ignore_eos": True}
    answers = []
    for _ in range(2):
        with serve(MODEL, "--max-context", "512", "--device", "cpu", "--park-dir", tmp_path) as server:
            answers.append(json.loads(fetch(server, "/completion", body)[1]))
    assert [answer["timings"]["cache_n"] for answer in answers] == [0, 256]
    assert answers[0]["completion_probabilities"] == answers[1]["completion_probabilities"]
