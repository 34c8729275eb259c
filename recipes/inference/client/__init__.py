"""The client of an OpenAI-compatible server, for served models and for the judge.

    fields = {"model": "big", **chat_fields(question.prompt, question.tools), "max_tokens": 256}
    request = Request(question.location, fields, extra_body={})
    endpoint = Endpoint("http://127.0.0.1:8080/v1", api_key_env=None, concurrency=8)
    [reply] = endpoint.complete([request], journal)
    answer = read_reply(reply, question)

`messages`, `images` and `requests` write a request. `connection` sends one, and `endpoint` many, with `batch` for the
threads. `replies` and `streams` read what comes back.
"""
