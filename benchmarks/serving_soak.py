"""Send `recipes serve` a mix of good and bad requests, check each outcome, and watch the server's memory.

    python benchmarks/serving_soak.py outputs/tickets
    python benchmarks/serving_soak.py outputs/receipts --requests 10000

The server is started here, on loopback, with a language model and any further flags that you give. Nearly every request
has a new text, system prompt, tool or image size, so a cache without a limit shows as growth. The exit status is 1 if
any request is lost or gets the wrong outcome.
"""

import argparse
import base64
import io
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from PIL import Image

CHAT = "/v1/chat/completions"
MAX_BODY_BYTES = 200_000
MAX_TOKENS = 8
SECONDS_UNTIL_LOST = 300
REPORTS = 10


class WrongOutcome(Exception):
    pass


def expect(condition, detail):
    if not condition:
        raise WrongOutcome(str(detail)[:300])


def words(draw, most=5):
    return " ".join("".join(draw.choices("abcdefghé世", k=3)) for _ in range(draw.randint(1, most)))


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def image_url(draw):
    size = (draw.randint(16, 120), draw.randint(16, 120))
    content = io.BytesIO()
    Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])).save(content, "png")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def chat_with_image(url):
    return chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}])


class Requests:
    """Each method that takes `draw` sends one kind of request, and raises `WrongOutcome` unless it ends as it must."""

    def __init__(self, port):
        self.port = port
        # A kept connection may be closed by the server just as it is reused, which would look like a lost request.
        limits = httpx.Limits(keepalive_expiry=1)
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, timeout=SECONDS_UNTIL_LOST, limits=limits, trust_env=False)
        self.first_answers = {text: self.answer(text) for text in ("red cat", "Where is my card?", "one two three")}

        self.kinds = [
            self.repeated, self.sampled, self.streamed, self.rows, self.system_prompt, self.own_labels, self.hang_up,
            self.oversize, self.malformed, self.past_a_limit, self.forbidden,
        ]  # fmt: skip
        probes = {self.tools: self.chat_with_tool(random), self.images: chat_with_image(image_url(random))}
        self.kinds += [kind for kind, body in probes.items() if self.http.post(CHAT, json=body).status_code != 400]

    def post(self, route, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = self.http.post(route, content=content, headers={"Content-Type": "application/json"} | headers)
        expect(response.status_code == status, f"{response.status_code} {response.text}")
        expect(status == 200 or response.json()["error"]["message"], response.text)
        return response

    def answer(self, text):
        return self.post(CHAT, chat(text)).json()["choices"][0]["message"]["content"]

    def chat_with_tool(self, draw):
        function = {"name": f"tool_{draw.getrandbits(32)}", "description": words(draw), "parameters": {}}
        return chat(words(draw), tools=[{"type": "function", "function": function}])

    # Good requests.

    def repeated(self, draw):
        """Check that an answer goes to its own client, and doesn't depend on the other requests in its batch."""
        text = draw.choice(list(self.first_answers))
        answer = self.answer(text)
        expect(answer == self.first_answers[text], answer)

    def sampled(self, draw):
        count = draw.randint(1, 3)
        completion = self.post(CHAT, chat(words(draw), n=count, temperature=draw.choice([0.7, 1.0]))).json()
        expect(len(completion["choices"]) == count, completion)

    def streamed(self, draw):
        text = draw.choice(list(self.first_answers))
        *events, last = self.post(CHAT, chat(text, stream=True)).text.strip().split("\n\n")
        deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
        answer = "".join(delta.get("content", "") for delta in deltas)
        expect(last == "data: [DONE]" and answer == self.first_answers[text], events)

    def rows(self, draw):
        usable = [words(draw) for _ in range(draw.randint(1, 4))]
        results = self.post("/predict", {"rows": [*usable, {words(draw): None}]}).json()["results"]
        expect(["missing" in result for result in results] == [False] * len(usable) + [True], results)

    def system_prompt(self, draw):
        body = chat(words(draw))
        body["messages"].insert(0, {"role": "system", "content": words(draw, 20)})
        self.post(CHAT, body)

    def own_labels(self, draw):
        labels = [words(draw, 2) for _ in range(3)]
        completion = self.post(CHAT, chat(words(draw), structured_outputs={"choice": labels})).json()
        expect(completion["choices"][0]["message"]["content"] in labels, completion)

    def tools(self, draw):
        self.post(CHAT, self.chat_with_tool(draw))

    def images(self, draw):
        self.post(CHAT, chat_with_image(image_url(draw)))
        self.post("/predict", {"rows": [{"prompt": words(draw), "images": [image_url(draw)]}]})

    # Bad requests.

    def hang_up(self, draw):
        """Close the connection within the body, or while the answer is being written."""
        body = chat_with_image(image_url(draw)) if self.images in self.kinds else chat(words(draw))
        content = json.dumps(body | {"stream": draw.random() < 0.5, "max_tokens": 4 * MAX_TOKENS}).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode())
            connection.sendall(content[: draw.choice([10, None, None])])
            time.sleep(draw.random() / 5)

    def oversize(self, draw):
        self.post(draw.choice([CHAT, "/predict"]), chat("a" * MAX_BODY_BYTES), 413)

    def malformed(self, draw):
        bodies = [
            draw.randbytes(50),
            b'{"rows": [',
            b"[" * 5000,
            b'{"n": NaN}',
            rb'{"user": "\ud800"}',
            chat(None, n=0),
        ]
        self.post(draw.choice([CHAT, "/predict"]), draw.choice(bodies), 400)

    def past_a_limit(self, draw):
        self.post(CHAT, chat(words(draw), **{draw.choice(["n", "max_tokens"]): 10**6}), 400)

    def forbidden(self, draw):
        body, status, headers = draw.choice(
            [
                (chat("a", model=words(draw)), 404, {}),
                (chat("a", chat_template_kwargs={"chat_template": words(draw)}), 400, {}),
                (chat_with_image(f"http://127.0.0.1:{self.port}/image.png"), 400, {}),
                (chat("a"), 403, {"Origin": "http://page.invalid"}),
                (chat("a"), 415, {"Content-Type": "text/plain"}),
            ]
        )
        self.post(CHAT, body, status, **headers)

    def send(self, number):
        """Send the request of this number. Return its kind, and what went wrong or None."""
        draw = random.Random(number)
        kind = draw.choice(self.kinds)
        try:
            kind(draw)
        except (WrongOutcome, httpx.HTTPError, OSError, ValueError, LookupError) as error:
            return kind.__name__, repr(error)
        return kind.__name__, None


def wait_for_port(server, log):
    while not (announced := re.search(r"http://127\.0\.0\.1:(\d+)", log.read_text())):
        if server.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.2)
    return int(announced[1])


def soak(requests, server, count, clients):
    """Send the requests, print the server's memory along the way, and return the number that went wrong."""
    sent = Counter()
    failures = 0
    start_time = time.perf_counter()
    print("requests  seconds  RSS in MiB  threads  open files")
    with ThreadPoolExecutor(clients) as pool:
        for done, (kind, failure) in enumerate(pool.map(requests.send, range(count)), 1):
            sent[kind] += 1
            if failure:
                failures += 1
                print(f"request {done - 1} ({kind}): {failure}")
            if done % max(count // REPORTS, 1) == 0:
                usage = f"{server.memory_info().rss / 2**20:11.1f} {server.num_threads():8} {server.num_fds():11}"
                print(f"{done:8} {time.perf_counter() - start_time:8.1f} {usage}", flush=True)
    print(", ".join(f"{kind} {number}" for kind, number in sorted(sent.items())))
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    args, flags_for_server = parser.parse_known_args()

    # The queue has little more room than the clients need, so places that are never freed soon show as a 429.
    settings = {
        "port": 0,
        "max_new_tokens": MAX_TOKENS,
        "max_body_bytes": MAX_BODY_BYTES,
        "max_queue": 2 * args.clients,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "recipes", "serve", args.model, *flags, *flags_for_server]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"TMPDIR": folder})
        try:
            requests = Requests(wait_for_port(server, log))
            failures = soak(requests, psutil.Process(server.pid), args.requests, args.clients)
            time.sleep(1)  # The server may not have noticed the last hang-ups yet.
            images_left = len(list(Path(folder).glob("recipes-serve-*")))
            server.terminate()
            status = server.wait(SECONDS_UNTIL_LOST)
        finally:
            server.kill()
        errors = len(re.findall("A request failed|Traceback", log.read_text()))

    print(f"Lost or wrong: {failures} of {args.requests}. Errors in the server's log: {errors}.")
    print(f"Folders of images left behind: {images_left}. The server's exit status after SIGTERM: {status}.")
    sys.exit(1 if failures or errors or images_left or status else 0)


if __name__ == "__main__":
    main()
