"""Turn a row's messages into the prompt text that a server would send, and the answer text that the model learns."""
