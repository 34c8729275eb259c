"""report.html in a real browser: what it shows, and that users' text stays text."""

import json
import random
import re
from collections import Counter

import pytest

from recipes import evaluate, report
from recipes.storage.escaping import ESCAPED_COLUMN, escape
from recipes.toolkit import read_rows

from support import tiny, tools, vision
from support.pages import page_data, save_csv, shown_lines
from support.stand_in_server import completion

LABELS = ("cat", "dog", "bird")
ROWS = [{"question": f"animal {number} here", "answer": LABELS[number % 3]} for number in range(60)]
OLD_IS_RIGHT = set(range(20))
NEW_IS_RIGHT = set(range(5, 50))


def lines(numbers):
    return sorted(number + 1 for number in numbers)


@pytest.fixture
def two_models(serve, tmp_path):
    """The page of two served models, each of which says "cat" or "dog" when it is wrong."""

    def reply(body):
        number = int(body["messages"][-1]["content"].split()[1])
        is_right = number in (OLD_IS_RIGHT if body["model"] == "old" else NEW_IS_RIGHT)
        return LABELS[number % 3] if is_right else ("dog", "cat", "cat")[number % 3]

    server = serve(reply, models=("old", "new"))
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    evaluate.run("old", "new", base_url=server.url, dataset_name=data, metrics="exact_match", output_dir=tmp_path / "e")
    return tmp_path / "e/report.html"


@pytest.fixture
def classify(models, tmp_path):
    """Evaluates a tiny random model as a classifier of some labels."""

    def run(labels, count, **options):
        draw = random.Random(0)
        rows = [{"question": tiny.sentence(draw), "label": labels[number % len(labels)]} for number in range(count)]
        data = tiny.write_rows(tmp_path / "labelled.jsonl", rows)
        return evaluate.run(models(), dataset_name=data, label_column="label", output_dir=tmp_path / "e", **options)

    return run


def test_the_page_opens_with_the_verdict_and_draws_the_intervals(two_models, open_page):
    page = open_page(two_models)
    difference = tiny.read_json(two_models.parent, "evaluation.json")["models"]["new"]["difference_from_first"]
    verdict = page.locator("h1").inner_text()
    assert verdict.startswith("new is better than old") and "beyond chance" in verdict
    assert all(f"{value:+.3f}" in verdict for value in (25 / 60, difference["exact_match"]["low"]))

    bar = page.locator(".metrics .bar").nth(1)
    track, dot = (bar.locator(name).bounding_box() for name in (".track", "circle"))
    assert (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"] == pytest.approx(45 / 60, abs=0.01)
    assert "holds rows" in page.locator(".privacy").inner_text()


def test_the_filters_give_the_wrong_fixed_and_broken_rows(two_models, open_page):
    page = open_page(two_models)
    expected = {
        "Wrong": set(range(60)) - NEW_IS_RIGHT,
        "Fixed": NEW_IS_RIGHT - OLD_IS_RIGHT,
        "Broken": OLD_IS_RIGHT - NEW_IS_RIGHT,
    }
    for name, numbers in expected.items():
        page.get_by_role("radio", name=f"{name} {len(numbers)}").check()
        assert sorted(shown_lines(page)) == lines(numbers)

    page.locator("#right-label").select_option(label="dog")
    assert sorted(shown_lines(page)) == lines({1, 4})
    page.locator("#model").select_option(label="old")
    page.locator("#baseline").select_option(label="new")
    page.get_by_role("radio", name="Fixed").check()
    assert sorted(shown_lines(page)) == lines({1, 4})


def test_every_row_is_reached_by_paging_and_by_search(two_models, open_page):
    page = open_page(two_models)
    first_page = shown_lines(page)
    assert sorted(first_page[:15]) == lines(set(range(60)) - NEW_IS_RIGHT)
    page.get_by_role("button", name="Next").click()
    assert sorted(first_page + shown_lines(page)) == lines(range(60))

    page.get_by_label("Search").fill("HERE 57 dog")
    assert shown_lines(page) == [58]
    assert page.locator(".row .text").all_text_contents() == ["animal 57 here", "cat", "dog", "dog"]
    page.get_by_label("Search").fill("(.*")
    assert shown_lines(page) == []


def test_a_cell_of_the_matrix_filters_the_rows_and_the_csv_has_just_those(two_models, open_page, tmp_path):
    page = open_page(two_models)
    birds_called_cat = [number for number in range(2, 60, 3) if number not in NEW_IS_RIGHT]
    page.locator("#matrix").get_by_role("button", name=f"bird as cat: {len(birds_called_cat)} of 20").click()
    assert sorted(shown_lines(page)) == lines(birds_called_cat)

    saved = save_csv(page, tmp_path / "saved.csv")
    assert sorted(row["prompt"] for row in saved) == sorted(ROWS[number]["question"] for number in birds_called_cat)
    assert {(row["reference"], row["answer of new"], row["exact_match of new"]) for row in saved} == {
        ("bird", "cat", "0")
    }


def test_it_works_by_keyboard_alone(two_models, open_page):
    page = open_page(two_models)
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.locator("#matrix button:focus").count():
            break
    for key in ("ArrowDown", "ArrowRight", "Enter"):  # bird as bird, cat as cat, cat as dog
        page.keyboard.press(key)
    assert sorted(shown_lines(page)) == lines(set(range(0, 60, 3)) - NEW_IS_RIGHT)

    page.keyboard.press("/")
    page.keyboard.type("54")
    assert shown_lines(page) == [55]
    page.get_by_role("radio", name="All").focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    assert page.get_by_role("radio", name="Right").is_checked() and shown_lines(page) == []


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_and_has_contrast_in_light_and_dark(two_models, open_page, scheme):
    page = open_page(two_models, viewport={"width": 340, "height": 700}, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    def style(selector, name):
        return luminance(page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}"))

    assert (style("body", "backgroundColor") < 0.1) == (scheme == "dark")
    for text, ground in (("h1", "#verdict"), (".privacy", "body"), (".badge.wrong",) * 2, (".badge.better",) * 2):
        darker, lighter = sorted([style(text, "color"), style(ground, "backgroundColor")])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text


def test_the_verdict_and_the_metrics_need_no_script(two_models, open_page):
    page = open_page(two_models, java_script_enabled=False)
    assert page.locator("h1").is_visible() and "0.750" in page.locator(".metrics").first.inner_text()


def test_the_most_confident_mistakes_come_first_and_the_threshold_is_that_of_the_flag(
    classify, open_page, tmp_path, capsys
):
    rows = classify(["cat", "dog", "the"], 45)["rows"]
    mistakes = sorted((row for row in rows if not row["accuracy"]), key=lambda row: -row["probability"])
    expected = [int(row["row"].split()[-1]) for row in mistakes]
    assert [int(line) for line in re.findall(r"line (\d+) \(0", capsys.readouterr().out)] == expected[:3]
    page = open_page(tmp_path / "e/report.html")
    assert shown_lines(page)[: len(expected)] == expected

    page.locator("#threshold").press("End")
    sentence = page.locator("#threshold-outcome").inner_text()
    threshold, labelled, accuracy = re.search(r"probability (\S+) labels (\d+) .* and (\S+)%", sentence).groups()
    [entry] = classify(["cat", "dog", "the"], 45, min_probability=float(threshold))["models"].values()
    assert 0 < int(labelled) < 45 and entry["metrics"]["labelled"]["value"] == pytest.approx(int(labelled) / 45)
    assert f"{100 * entry['metrics']['accuracy_if_labelled']['value']:.1f}" == accuracy


def test_a_matrix_of_77_labels_starts_with_the_most_confused_and_adds_up(classify, open_page, tmp_path):
    rows = classify([f"intent {number}" for number in range(77)], 154)["rows"]
    page = open_page(tmp_path / "e/report.html")
    assert page.locator("#matrix tbody tr").count() == 16

    page.get_by_role("button", name="Show all 77 labels").click()
    cells = page.locator("#matrix button").evaluate_all("buttons => buttons.map(button => button.title)")
    pairs = Counter((row["reference"], row["answer"]) for row in rows)
    assert sorted(cells) == sorted(f"{right} as {given}: {count} of 2 rows" for (right, given), count in pairs.items())


def test_json_answers_get_a_matrix_for_each_field(serve, open_page, tmp_path):
    rows = [{"question": f"n {number}", "team": "ab"[number % 2], "size": "sml"[number % 3]} for number in range(12)]
    server = serve(lambda body: '{"team": "a", "size": "m"}')
    options = {"answer_columns": ["team", "size"], "metrics": "field_accuracy", "output_dir": tmp_path / "e"}
    evaluate.run("big", base_url=server.url, dataset_name=tiny.write_rows(tmp_path / "r.jsonl", rows), **options)
    page = open_page(tmp_path / "e/report.html")
    page.locator("#field").select_option("size")
    page.locator("#matrix").get_by_role("button", name="l as m").click()
    assert sorted(shown_lines(page)) == [3, 6, 9, 12]


def test_chats_reasoning_and_tool_calls_are_shown_as_such(serve, open_page, tmp_path):
    row = tools.log("first", "an answer", tiny.turn("user", "now look"), tools.call("look", word="cat"))
    row["messages"].insert(0, tiny.turn("system", "Be brief."))
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}
    server = serve(lambda body: completion(None, "tool_calls", tool_calls=[call], reasoning_content="a secret plan"))
    data = tiny.write_rows(tmp_path / "r.jsonl", [row])
    evaluate.run("big", base_url=server.url, dataset_name=data, metrics="tool_call_match", output_dir=tmp_path / "e")

    page = open_page(tmp_path / "e/report.html")
    last_turn = page.locator(".row").first
    assert last_turn.locator(".prompt .role").all_text_contents() == ["user", "assistant", "user"]
    assert last_turn.locator("summary").all_text_contents() == ["System prompt", "Reasoning"]
    assert last_turn.locator(".call").all_text_contents() == ['tool calllook {"word": "cat"}', 'tool calladd {"a": 7}']
    assert "wrong_tool" in last_turn.locator(".facts").inner_text()
    assert not last_turn.get_by_text("a secret plan").is_visible()
    page.get_by_label("Search").fill("secret")
    assert last_turn.locator("mark").is_visible()


def test_images_are_inside_the_page(serve, open_page, tmp_path):
    data = vision.save_rows(tmp_path, "sft", count=2, counts=(1, 2), size=(1024, 256))
    server = serve(lambda body: "cat")
    evaluate.run("big", base_url=server.url, dataset_name=data, metrics="exact_match", output_dir=tmp_path / "e")
    (tmp_path / "img/0-0.png").unlink()

    page = open_page(tmp_path / "e/report.html")
    sizes = page.locator(".row img").evaluate_all("all => all.map(image => [image.naturalWidth, image.naturalHeight])")
    assert sizes == [[512, 128]] * 3 and str(tmp_path) not in page.content()
    later = open_page(report.run(tmp_path / "e", output_file=tmp_path / "later.html"))
    assert later.locator(".row img").count() == 2 and later.get_by_text("moved or changed").count() == 1


def test_a_long_row_can_be_unfolded(serve, open_page, tmp_path):
    data = tiny.write_rows(tmp_path / "r.jsonl", [{"question": "line\n" * 80 + "the end", "answer": "a"}])
    server = serve(lambda body: "a")
    evaluate.run("big", base_url=server.url, dataset_name=data, metrics="exact_match", output_dir=tmp_path / "e")
    page = open_page(tmp_path / "e/report.html")
    hidden_height = "node => node.scrollHeight - node.clientHeight"
    assert page.locator(".prompt .content").evaluate(hidden_height) > 0
    page.get_by_role("button", name="Show the whole row").click()
    assert page.locator(".prompt .content").evaluate(hidden_height) == 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "reward", "clm"])
def test_rows_that_were_measured_by_likelihood_show_their_texts(recipe, trained, data, open_page, tmp_path):
    evaluate.run(trained(recipe), output_dir=tmp_path / "e")
    page = open_page(tmp_path / "e/report.html")
    page.locator("#order").select_option("data")
    first_row = tiny.read_rows(data[recipe] / "test.jsonl")[0]
    texts = [value[0]["content"] if isinstance(value, list) else value for value in first_row.values()]
    assert page.locator(".row").first.locator(".text").all_text_contents() == [t for t in texts if isinstance(t, str)]
    assert page.locator("#training polyline").count() >= 2


# Users' text stays text.

HOSTILE = [
    "</script><script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "<!--<script>",
    '=HYPERLINK("http://127.0.0.1:9","x")',
    "@SUM(1+1)",
    "-2+3",
    "{{ 7 * 7 }} &amp; \u2028 \u202e",
    "__proto__",
]


def test_hostile_prompts_answers_labels_and_names_stay_text(serve, open_page, tmp_path):
    rows = [{"question": f"{text} {number}", "answer": text} for number, text in enumerate(HOSTILE * 2)]
    data = tiny.write_rows(tmp_path / "=1+1 <img src=x onerror=alert(3)>.jsonl", rows)
    names = ("=cmd<b>one</b>", "</title><svg onload=alert(4)>")

    def reply(body):
        return HOSTILE[(int(body["messages"][-1]["content"].split()[-1]) + 1) % len(HOSTILE)]

    server = serve(reply, models=names)
    evaluate.run(*names, base_url=server.url, dataset_name=data, metrics="exact_match", output_dir=tmp_path / "e")
    page = open_page(tmp_path / "e/report.html")
    page.locator("#order").select_option("data")
    assert page.locator("img, b, [onload], [onerror]").count() == 0 and page.locator("script").count() == 2
    assert page.locator(".prompt .text").all_text_contents() == [row["question"] for row in rows]
    assert sorted(page.locator("#matrix tbody th").all_text_contents()) == sorted(HOSTILE)
    assert all(name in page.locator("h1").inner_text() for name in (*names, data.name))

    saved = save_csv(page, tmp_path / "saved.csv")
    cells = [cell for row in saved for pair in row.items() for cell in pair]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    _, read_back = read_rows(dataset_name=tmp_path / "saved.csv", answer_columns=["reference"])
    assert [(row.columns["prompt"], row.columns["reference"]) for row in read_back] == [
        (row["question"], row["answer"]) for row in rows
    ]


def test_hostile_settings_and_run_names_stay_text(trained, open_page, tmp_path):
    runs = [trained("sft", name="<img src=x onerror=alert(1)>", system_prompt=HOSTILE[0]), trained("sft")]
    page = open_page(report.run(*runs, output_file=tmp_path / "page.html"))
    assert page.locator("img, script").count() == 0
    assert HOSTILE[0] in page.locator("#settings").inner_text() and runs[0].name in page.locator("#runs").inner_text()


def test_the_page_escapes_cells_as_the_other_commands_do(two_models, open_page):
    draw = random.Random(0)
    pieces = [
        *"=+-@\uff1d'\" \t\r\n\0\ufeff\x1c\x85\xa0017.,:/$e_é\u0663",
        "mar",
        "TRUE",
        "_x000D_",
        "word",
        "12345678",
    ]
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(4000)] + [ESCAPED_COLUMN, ""]
    assert open_page(two_models).evaluate("texts => texts.map(escapeCell)", texts) == [escape(text) for text in texts]


def test_the_policy_stops_foreign_code_and_every_request(two_models, open_page, serve):
    server = serve(lambda body: "")
    injected = (
        "<script>window.ran = true</script><img src='data:,' onerror='window.ran = true'>"
        f"<img src='{server.url}'><link rel=stylesheet href='{server.url}'><iframe src='{server.url}'></iframe>"
    )
    tampered = two_models.read_text().replace("<main>", f"<main>{injected}")
    two_models.write_text(tampered)
    page = open_page(two_models, is_watched=False)
    assert (
        page.evaluate("url => fetch(url, {mode: 'no-cors'}).then(() => 'sent', () => 'blocked')", server.url)
        == "blocked"
    )
    assert (page.evaluate("window.ran"), server.headers, len(shown_lines(page))) == (None, [], 50)

    two_models.write_text(re.sub(r'<meta http-equiv="Content-Security-Policy".*', "", tampered))
    assert open_page(two_models, is_watched=False).evaluate("window.ran") and server.headers


def test_a_page_with_too_many_rows_keeps_the_worst_and_says_so(two_models, open_page, monkeypatch, tmp_path):
    monkeypatch.setattr("recipes.reports.rows.DEFAULT_MAX_ROWS", 50)
    page = open_page(report.run(two_models.parent, output_file=tmp_path / "page.html"))
    assert set(shown_lines(page)) >= set(lines(set(range(60)) - (NEW_IS_RIGHT & OLD_IS_RIGHT)))
    assert re.search(r"50 of the 60 rows.*--max_rows 60", page.locator("#row-limit").inner_text())
    assert sum(map(int, page.locator("#matrix button").all_text_contents())) == 60

    report.run(two_models.parent, output_file=tmp_path / "page.html", max_rows=60)
    assert len(page_data(tmp_path / "page.html")["dataSets"][0]["rows"]) == 60
    without_rows = open_page(report.run(two_models.parent, output_file=tmp_path / "page.html", max_rows=0))
    assert "animal" not in without_rows.content() and "holds no rows" in without_rows.locator(".privacy").inner_text()
    assert "line" not in json.dumps(page_data(tmp_path / "page.html"))
