"""Start `recipes serve`: take the port, open and load the models, and answer requests until a signal comes."""

import signal
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import uvicorn

from recipes.config.arguments import AskArguments
from recipes.data.rows.compose import Composer
from recipes.data.types import Row, new_turn
from recipes.inference.local import LocalModel, share_base_weights, use_same_dtype
from recipes.inference.model import Model
from recipes.inference.names import short_name
from recipes.inference.opening import check_labels, open_models
from recipes.inference.queries import Query
from recipes.inference.served import ServedModel
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.serving.app import create_app
from recipes.serving.reading import Deployment
from recipes.serving.settings import Limits, ListenArguments
from recipes.serving.workers import Batcher, Forwarder, Worker
from recipes.task.run_map import map_remedy
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, Stopped

_EXIT_STATUS_AFTER_SIGNAL = {128 + number for number in (signal.SIGINT, signal.SIGTERM)}


def serve(
    names: Sequence[str],
    listening: ListenArguments,
    limits: Limits,
    prompting: AskArguments,
    labels: LabelArguments,
    inference: InferenceArguments,
    backend: ServerArguments,
) -> None:
    """Serve the models until SIGTERM or Ctrl-C, and then let the requests that are under way finish."""
    if inference.max_new_tokens > limits.max_tokens_limit:
        raise Refusal(
            "--max_new_tokens, the default of a request's max_tokens, exceeds --max_tokens_limit. Raise that."
        )

    # The port is taken first, so that one which is in use is reported before the weights are loaded.
    with closing(_bound_socket(listening)) as listener:
        open_all = partial(open_models, names, inference, prompting, labels, backend, all_are_served=True)
        deployments = deploy(open_all)
        worker: Worker = Forwarder(backend.max_concurrency) if backend.base_url else Batcher()
        app = create_app(deployments, worker, limits, listening.key())
        # uvicorn's own log would show each request's path and query, in which a client may have put a key.
        config = uvicorn.Config(app, access_log=False, log_level="error", server_header=False, ws="none")
        listener.listen(config.backlog)
        _notice_missing_maps(deployments)
        _say_how_to_ask(deployments, listener)
        try:
            answer_requests(uvicorn.Server(config), listener, worker)
        except Stopped as stop:  # uvicorn raises the signal again once all requests have been answered.
            if stop.code not in _EXIT_STATUS_AFTER_SIGNAL:
                raise
    say("The server has stopped.")


def answer_requests(server: uvicorn.Server, listener: socket.socket, worker: Worker) -> None:
    """Serve requests until SIGTERM or Ctrl-C. The models run on this thread, and the HTTP server on another.

    The models must run on the thread that loaded them. A second thread would start its own OpenMP threads, and with
    more of those than cores, OpenMP puts them to sleep between operations. On a CPU that costs a third of the speed.
    """
    with server.capture_signals(), ThreadPoolExecutor(1, "http") as http_thread:
        serving = http_thread.submit(server.run, [listener])
        serving.add_done_callback(lambda _: worker.stop())
        try:
            worker.run()
        finally:  # If the worker has crashed, no request would ever be answered.
            server.should_exit = True
            server.force_exit = True
        serving.result()


def _bound_socket(listening: ListenArguments) -> socket.socket:
    """Return a socket that is bound to --host and --port, and doesn't accept connections yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            listening.host, listening.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A restart can then take the port at once.
        listener.bind(address)
    except OSError as error:
        raise Refusal(
            f"Can't listen on {listening.host}, port {listening.port}: {error.strerror}. Choose another "
            "--port or --host."
        ) from None
    return listener


def deploy(open_all: Callable[[], list[Model]]) -> list[Deployment]:
    """Open the models, and make each ready to answer at once."""
    models = open_all()
    _check_label_settings(models)
    local_models = [model for model in models if isinstance(model, LocalModel)]
    use_same_dtype(local_models)
    share_base_weights(local_models)
    for model in models:
        if isinstance(model, LocalModel):
            _load_and_warm_up(model)
        elif isinstance(model, ServedModel):
            model.asks_only_once = True

    readers = open_all() if local_models else models
    short_name_counts = Counter(short_name(model.name) for model in models)
    deployments = []
    for model, reader in zip(models, readers, strict=True):
        reader.min_probability = model.min_probability
        has_unique_short_name = short_name_counts[short_name(model.name)] == 1
        deployments.append(Deployment(short_name(model.name) if has_unique_short_name else model.name, model, reader))
    return deployments


def _check_label_settings(models: list[Model]) -> None:
    """Refuse settings about labels that can't apply. Among several models, --min_probability is for the classifiers."""
    has_classifier = any(model.labels for model in models)
    for model in models:
        if has_classifier and not model.labels:
            model.min_probability = None
        check_labels(model)


def _load_and_warm_up(model: LocalModel) -> None:
    """Load the weights and answer one made-up prompt, so that no request waits for them or for the system prompt."""
    say(f"Loading {model.name} in {model.options.dtype}.")
    model.is_long_lived = True
    _ = model.model
    if not model.writes_text:
        return
    text = "a".join(Composer(model.prompt_template).fixed_parts()) or "a"
    with suppress(Refusal):  # The model's template may need an image.
        question = model.read_chat(Row("", {"messages": [new_turn("user", text)]}))
        model.answer([Query(question, replace(model.decoding(), max_new_tokens=1))])


def _notice_missing_maps(deployments: Sequence[Deployment]) -> None:
    """Tell the user about each model whose training's rows /predict can't take, because --map isn't given."""
    for deployment in deployments:
        model = deployment.reader
        if model.task.map and model.data.map is None:
            notice(
                f"{model.name} was trained on rows that a function had converted, so /predict will refuse such rows. "
                f"{map_remedy(model.task.map)}"
            )


def _say_how_to_ask(deployments: Sequence[Deployment], listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    names = ", ".join(deployment.name for deployment in deployments)
    say(f"Serving {names} at {url}. Press Ctrl-C to stop.")
    say(f"  OpenAI's API   {url}/v1")
    say(f'  rows           POST {url}/predict with {{"rows": [...]}}')
