"""What requests and models share: a batch, a system prompt's keys and values, and a base model's weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from peft import PeftModel

import recipes

from support import templates, tiny
from support.http_serving import CHAT, Passes, error_of, served_in_process, user, wait_until

PROMPTS = ["red cat", "why", "one two three"]


def responses_when_sent_together(server, bodies):
    """Send requests while the model is held in another one. Return their responses, and the passes that followed."""
    [model] = server.models.values()
    with ThreadPoolExecutor(len(bodies) + 1) as pool, Passes(model, hold_at=1) as passes:
        pool.submit(server.post, CHAT, {"messages": user("how"), "max_tokens": 1})
        passes.wait_until_held()
        server.jobs.clear()
        futures = [pool.submit(server.post, CHAT, body) for body in bodies]
        wait_until(lambda: len(server.jobs) == len(bodies))
        passes.release()
        return [future.result() for future in futures], passes.ids[1:]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3}])
def test_requests_that_wait_together_form_one_batch_and_keep_their_own_limits(untrained, sampling):
    limits = [2, 9, 5]
    bodies = [{"messages": user(text), "max_tokens": n} | sampling for text, n in zip(PROMPTS, limits, strict=True)]
    alone = [untrained.post(CHAT, body).json() for body in bodies]

    responses, passes = responses_when_sent_together(untrained, bodies)
    together = [response.json() for response in responses]
    assert len(passes[0]) == 3
    assert len(passes) == max(limits)
    assert [one["usage"]["completion_tokens"] for one in together] == limits
    assert [one["choices"] for one in together] == [one["choices"] for one in alone]


def test_a_request_that_breaks_its_batch_fails_alone_and_is_not_quoted(untrained, monkeypatch, capsys):
    model = untrained.models[untrained.name]
    answer = model.answer

    def answer_unless_poisoned(queries):
        texts = [query.question.prompt[-1]["content"] for query in queries]
        if "poison" in texts:
            raise ValueError(texts)
        return answer(queries)

    monkeypatch.setattr(model, "answer", answer_unless_poisoned)
    bodies = [{"messages": user(text)} for text in ("why", "poison", "what")]
    responses, _ = responses_when_sent_together(untrained, bodies)
    assert [response.status_code for response in responses] == [200, 500, 200]
    assert error_of(responses[1]) == (500, None, None)
    log = capsys.readouterr().err
    assert "ValueError" in log
    assert "'poison'" not in log + responses[1].text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chat", "classifier"])
def test_a_system_prompt_runs_once_for_the_life_of_the_server(runs, kind):
    started_with = "Sort the tickets, quickly and well. " * 3
    own = [tiny.turn("system", "Say which of the animals it is about. " * 3)]
    with served_in_process(runs(kind).folder, system_prompt=started_with, max_new_tokens=1) as server:
        model = server.models[kind]

        def tokens_run(messages):
            with Passes(model) as passes:
                server.complete(kind, messages)
            return passes.tokens

        system_tokens = min(len(model.tokenizer.encode(text)) for text in (started_with, own[0]["content"]))
        assert tokens_run(user("red cat")) < system_tokens  # It ran before the first request.
        assert tokens_run(own + user("red cat")) > system_tokens
        for text in PROMPTS:
            assert tokens_run(own + user(text)) < system_tokens
            assert tokens_run(user(text)) < system_tokens


def addresses(model, part):
    """Return where the base's weights with `part` in their names are in memory."""
    weights = model.model.named_parameters()
    found = {weight.data_ptr() for name, weight in weights if part in name and "lora_" not in name}
    assert found
    return found


def assert_served_unmerged_on_one_base_as_if_alone(server, folders):
    first, *others = server.models.values()
    for model in others:
        assert addresses(model, "_proj") == addresses(first, "_proj")
    assert all(isinstance(model.model, PeftModel) for model in server.models.values())
    assert not any(getattr(layer, "merged", False) for layer in first.model.modules())

    served = [server.predict(PROMPTS, folder.name) for folder in folders]
    assert served == [recipes.load(folder, max_new_tokens=8, use_cpu=True).predict(PROMPTS) for folder in folders]
    assert len(set(map(str, served))) == len(folders)


@pytest.mark.slow
def test_adapters_hold_one_copy_of_their_base_even_if_one_adds_tokens(trained, tmp_path):
    (tmp_path / "gemma.jinja").write_text(templates.source("gemma3"))
    lora = {"use_peft": True, "learning_rate": 5e-3}
    folders = [
        trained("sft", "adds-tokens", chat_template=tmp_path / "gemma.jinja", **lora),
        trained("sft", "first", **lora),
        trained("sft", "second", seed=1, **lora),
    ]
    with served_in_process(*folders, max_new_tokens=8) as server:
        adds_tokens, first, second = server.models.values()
        assert len(adds_tokens.tokenizer) > len(first.tokenizer)
        assert addresses(first, "embed_tokens") == addresses(second, "embed_tokens")
        assert_served_unmerged_on_one_base_as_if_alone(server, folders)


@pytest.mark.slow
def test_adapters_hold_one_copy_of_a_4_bit_base(trained):
    qlora = {"use_peft": True, "load_in_4bit": True, "learning_rate": 5e-3}
    folders = [trained("sft", f"seed-{seed}", seed=seed, **qlora) for seed in (1, 2)]
    with served_in_process(*folders, max_new_tokens=8) as server:
        for model in server.models.values():
            assert "Params4bit" in {type(weight).__name__ for weight in model.model.parameters()}
        assert_served_unmerged_on_one_base_as_if_alone(server, folders)
