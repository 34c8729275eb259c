"""The flags of `recipes serve` alone. This module imports no heavy library, so that --help is quick."""

import os
from dataclasses import dataclass

from recipes.config.loopback import is_loopback
from recipes.config.values import setting
from trainers.runtime.errors import Refusal

_HIGHEST_PORT = 65_535


@dataclass
class ListenArguments:
    host: str = setting(
        "127.0.0.1", "The address to listen on (default: 127.0.0.1). Any other than loopback needs --serve_key_env."
    )
    port: int = setting(8000, "The port to listen on (default: 8000). With 0, a free one is chosen.")
    serve_key_env: str | None = setting(
        None, "The name of the environment variable that holds the key which every request must bring."
    )

    def __post_init__(self) -> None:
        if not 0 <= self.port <= _HIGHEST_PORT:
            raise Refusal(f"--port must be between 0 and {_HIGHEST_PORT}.")
        # The flag's value is not repeated in this message, as it may be the key itself.
        if self.serve_key_env is not None and not self.key():
            raise Refusal("--serve_key_env takes the name of an environment variable that is set to the key.")
        if not (self.key() or is_loopback(self.host)):
            raise Refusal(
                f"--host {self.host} lets other machines reach the server, so it needs a key. Put one into an "
                "environment variable, and name that variable with --serve_key_env."
            )

    def key(self) -> str:
        """Return the key that requests must bring, or "" if they need none."""
        return os.environ.get(self.serve_key_env or "", "").strip()


@dataclass
class Limits:
    max_body_bytes: int = setting(16 << 20, "The largest body of a request (default: 16 MiB).", "positive")
    max_characters: int = setting(
        1_000_000, "The most text in one request, not counting its images (default: 1,000,000).", "positive"
    )
    max_rows: int = setting(256, "The most rows in one request to /predict (default: 256).", "positive")
    max_images: int = setting(16, "The most images in one request (default: 16).", "positive")
    max_image_pixels: int = setting(25_000_000, "The most pixels in one image (default: 25,000,000).", "positive")
    max_tokens_limit: int = setting(
        4096, "The highest max_tokens that a request may ask for (default: 4096).", "positive"
    )
    max_n: int = setting(
        8, "The highest n, the number of answers, that a request may ask for (default: 8).", "positive"
    )
    max_queue: int = setting(
        128, "The most requests that may be waiting or running. A further one gets a 429 (default: 128).", "positive"
    )
