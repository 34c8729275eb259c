"""Images as people name and save them."""

import base64
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
from PIL import ExifTags, Image

from recipes import sft
from trainers.models.image_files import open_image

from support import tiny, vision

ASKED, ANSWER = "what cat", tiny.turn("assistant", "red")
TEXT = {"type": "text", "text": ASKED}


def chat(content, **keys):
    return {"messages": [{"role": "user", "content": content, **keys}, ANSWER]}


def layouts(encoded):
    url, plain = f"data:image/png;base64,{encoded}", {"question": ASKED, "answer": "red"}
    sharegpt = [{"from": "human", "value": f"<image>\n{ASKED}"}, {"from": "gpt", "value": "red"}]
    return [
        chat(f"<image>{ASKED}") | {"images": ["img/0.png"]},
        {"image": "img/0.png", "conversations": sharegpt},
        chat([{"type": "image"}, TEXT]) | {"images": ["img/0.png"]},
        chat(ASKED) | {"images": ["img/0.png"]},
        plain | {"image": "img/0.png"},
        plain | {"file_name": "img/0.png"},
        {"prompt": ASKED, "completion": "red", "Image Path": "img/0.png"},
        plain | {"image": url},
        chat([{"type": "image", "image": "img/0.png"}, TEXT]),
        chat([{"type": "image_url", "image_url": {"url": url}}, TEXT]),
        chat([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}, TEXT]),
        chat([{"inlineData": {"mimeType": "image/png", "data": encoded}}, {"text": ASKED}]),
        chat([{"image": {"format": "png", "source": {"bytes": encoded}}}, {"text": ASKED}]),
        chat(ASKED, images=[encoded]),
        chat(ASKED, image="img/0.png"),
        chat([{"text": ASKED, "image": "img/0.png"}]),
        plain | {"file_name": "first.png", "image": "img/0.png", "image_url": "https://example.com/0.png"},
    ]


@pytest.fixture
def image(tmp_path):
    return vision.draw(tmp_path / "img/0.png", 0)


@pytest.fixture
def seen(tokens, vision_models):
    """Each record's tokens and the digests of its images."""

    def dump(source, **options):
        records = tokens(source, model_name_or_path=vision_models("qwen2_5_vl"), **options)
        return [(one["input_ids"], [file["digest"] for file in one.get("image_files", ())]) for one in records]

    return dump


@pytest.fixture
def refused(train, vision_models, tmp_path):
    def message(rows, recipe="sft", **options):
        options = {"model_name_or_path": vision_models("qwen2_5_vl")} | options
        return train(recipe, 2, dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows), dry_run=True, **options)

    return message


def test_every_layout_and_file_gives_the_same_row(image, seen, vision_models, tmp_path):
    rows = layouts(base64.b64encode(image.read_bytes()).decode())
    found = seen(rows)
    assert found == found[:1] * len(rows) and len(found[0][1]) == 1
    (tmp_path / "table.csv").write_text(f"Photo,question,answer\nimg/0.png,{ASKED},red\n")
    assert seen(tmp_path / "table.csv", columns="images=Photo") == found[:1]
    (tmp_path / "lists.csv").write_text(f"images,question,answer\n['img/0.png'],{ASKED},red\n")
    tiny.write_rows(tmp_path / "img/metadata.jsonl", [{"file_name": "0.png", "question": ASKED, "answer": "red"}])
    stored = {"bytes": image.read_bytes(), "path": "elsewhere.png"}
    table = datasets.Dataset.from_list([{"image": stored, "question": ASKED, "answer": "red"}])
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "one.parquet")
    listed = datasets.Dataset.from_list([chat(ASKED) | {"images": [stored]}])
    listed.cast_column("images", datasets.List(datasets.Image())).save_to_disk(tmp_path / "saved")
    for name in ("lists.csv", "img", "one.parquet", "saved"):
        assert seen(tmp_path / name) == found[:1], name
    for given in (table, [{"image": Image.open(image), "question": ASKED, "answer": "red"}]):
        options = {"model_name_or_path": vision_models("qwen2_5_vl"), "output_dir": tmp_path / "run", "use_cpu": True}
        [record] = sft.build(dataset_name=given, **options).train_dataset
        assert (record["input_ids"], [record["image_files"][0]["digest"]]) == found[0]
    assert isinstance(table[0]["image"], Image.Image)


def test_a_text_model_refuses_every_layout(image, refused, models):
    for row in layouts(base64.b64encode(image.read_bytes()).decode()):
        printed = refused([row], model_name_or_path=models(), skip_bad_rows=True)
        assert "rows.jsonl, line 1" in printed and "vision-language" in printed


def test_what_cannot_show_an_image_refuses_it(image, refused, vision_models):
    row = {"image": "img/0.png", "question": ASKED, "answer": "red"}
    pair = {"image": "img/0.png", "prompt": ASKED, "chosen": "red", "rejected": "blue"}
    assert "grpo" in refused([row], "clm")  # It names the recipes that take images.
    assert "grpo" in refused([pair], "reward", model_name_or_path=vision_models("gemma3"))
    teacher = vision.save_model(image.parent / "teacher", "qwen2_5_vl", seed=1)
    printed = refused([row] * 4, "distill", teacher_model_name_or_path=teacher)
    assert "distill" in printed and "images" in printed
    assert "--packing" in refused([row], packing=True)
    assert "--compact" in refused([row], compact="on")
    printed = refused([row], processor_kwargs={"splitting": False})
    assert "--processor_kwargs" in printed and "splitting" in printed


def test_columns_that_only_have_an_images_name_are_left_alone(tokens):
    row = {"question": ASKED, "answer": "an <image> tag", "image": "python:3.11", "file_name": "main.py"}
    assert len(tokens([row, row | {"avatar": "a.png", "file_name": "scan.png"}])) == 2
    assert len(tokens([row | {"image": "a.png"}], columns="images=")) == 1


def test_a_column_that_may_hold_images_is_asked_about(image, refused, seen):
    for row in ({"Scan": "img/0.png"}, {"image": "img/0"}, {"b64": base64.b64encode(image.read_bytes()).decode()}):
        rows = [row | {"question": ASKED, "answer": "red"}]
        assert f"--columns images={next(iter(row))}" in refused(rows)
        assert seen(rows, columns="images=")[0][1] == []


def test_captions_need_a_prompt(image, refused, seen):
    rows = [{"file_name": "img/0.png", "text": "red"}]
    printed = refused(rows)
    assert "--prompt_template '<image>" in printed and "--answer_columns text" in printed
    composed = seen(rows, prompt_template=f"<image>{ASKED}", answer_columns="text")
    assert composed == seen([chat(ASKED) | {"image": "img/0.png"}])


def test_images_stand_where_they_are_marked(image, tokens, train, vision_models, tmp_path):
    vision.draw(tmp_path / "img/1.png", 1)
    turns = [tiny.turn("user", "one <image> two"), ANSWER, tiny.turn("user", "three<image>"), ANSWER]
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "images": ["img/1.png", "img/0.png"]}])
    printed = train(
        "sft", model_name_or_path=vision_models("idefics3"), dataset_name=path, dry_run=True, max_length=None
    )
    assert "User: one <image 1.png: 20 tokens> two<end_of_utterance>\nAssistant:[[ red" in printed
    assert "User: three<image 0.png: " in printed


def test_a_bad_image_is_reported_with_its_row(image, refused, seen, tmp_path):
    (tmp_path / "cut.png").write_bytes(image.read_bytes()[:200])
    (tmp_path / "text.jpg").write_text("<html>")
    Image.new("1", (10_000, 10_000)).save(tmp_path / "huge.png")
    Image.new("F", (20, 20)).save(tmp_path / "floats.tif")
    good = {"image": "img/0.png", "question": ASKED, "answer": "red"}
    for change, facts in [
        ({"image": "gone.png"}, ["gone.png"]),
        ({"image": "cut.png"}, ["cut.png", "PNG"]),
        ({"image": "text.jpg"}, ["text.jpg", "PNG"]),
        ({"image": "huge.png"}, ["huge.png", f"{Image.MAX_IMAGE_PIXELS:,}"]),
        ({"image": "~$0.png"}, ["~$0.png"]),
        ({"image": "floats.tif"}, ["floats.tif", "32-bit"]),
        ({"question": "<image><image>"}, ["<image>"]),
        ({"image": ["img/0.png"] * 2, "question": "<image>"}, ["<image>"]),
        ({"image": None, "question": "<|image_pad|>"}, ["token"]),
        ({"image": None, "question": "<image> what"}, ["<image>"]),
    ]:
        printed = refused([good, good | change])
        assert "rows.jsonl, line 2" in printed and all(fact in printed for fact in facts), change
    assert len(seen([good] * 9 + [good | {"image": "cut.png"}], skip_bad_rows=True)) == 9


@pytest.mark.parametrize(
    "recipe, cutting", [("sft", {}), ("sft", {"cut_long_rows": True}), ("dpo", {"max_prompt_length": 9})]
)
def test_no_image_is_cut(recipe, cutting, refused, tmp_path):
    rows = tiny.read_rows(vision.save_rows(tmp_path, recipe, 2, size=(32, 32)))
    assert "too long" in refused(rows, recipe, max_length=40, **cutting)


def test_a_url_is_fetched_only_if_that_is_allowed(image, refused, seen, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        row = {"image": f"http://127.0.0.1:{server.server_port}/img/0.png", "question": ASKED, "answer": "red"}
        assert "--fetch_image_urls" in refused([row]) and not asked
        fetched = seen([row, row], fetch_image_urls=True)
        server.shutdown()
    assert fetched == seen([row | {"image": "img/0.png"}] * 2) and asked == ["/img/0.png"]


def test_an_image_is_what_a_person_sees(tokens, vision_models, tmp_path):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255  # white above black
    upright[16:, :8] = 128
    plain = Image.fromarray(upright)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    plain.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif, quality=100)
    alpha = 255 - upright[..., 0]
    Image.fromarray(np.dstack([0 * upright, alpha])).save(tmp_path / "transparent.png")
    indexed = Image.fromarray(upright[..., 0] // 127, "P")
    indexed.putpalette([0, 0, 0, 128, 128, 128, 255, 0, 0])
    indexed.save(tmp_path / "palette.gif", transparency=2)
    plain.convert("L").save(tmp_path / "grey.png")
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    plain.convert("CMYK").save(tmp_path / "print.jpg", quality=100)
    plain.save(tmp_path / "web.webp", lossless=True)
    shutil.copy(tmp_path / "web.webp", tmp_path / "misnamed.JPG")
    names = sorted(path.name for path in tmp_path.iterdir())
    rows = [{"image": name, "question": ASKED, "answer": "red"} for name in names]
    for name, record in zip(names, tokens(rows, model_name_or_path=vision_models("gemma3")), strict=True):
        np.testing.assert_allclose(np.asarray(open_image(record["image_files"][0]), int), upright, atol=3, err_msg=name)


def test_the_text_alone_is_the_same_in_every_layout(image, tokens):
    rows = layouts(base64.b64encode(image.read_bytes()).decode())
    found = tokens(rows, columns="images=", chat_template="tokenizer")
    assert found == tokens([chat(ASKED)]) * len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_text_among_images_is_asked_in_the_same_way(recipe, image, train, tokens, vision_models, tmp_path):
    text, options = {"prompt": "why", "completion": "red"}, {"model_name_or_path": vision_models("qwen2_5_vl")}
    rows = [text, text | {"image": "img/0.png"}, text | {"image": None}]
    found = tokens(rows, recipe, **options)
    ids = "input_ids" if recipe == "sft" else "prompt_ids"
    assert found[0][ids] == found[2][ids] == tokens([chat("why")] * 2, recipe, **options)[0][ids]
    train(recipe, dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), max_steps=2, **options)
    notes = tiny.read_json(tmp_path, "run/data_report.json")["train"]["notes"]
    assert [note for note in notes if "column" in note] == []  # No column is reported as unused.


def test_no_image_goes_unseen(image, refused, seen, train, tmp_path):
    row = {"question": ASKED, "answer": "red"}
    printed = refused([row | {"image": "img/0.png"}], prompt_template="{image} {question}")
    assert "--prompt_template" in printed and "<image>" in printed
    printed = refused([row], prompt_template="<image>{question}")
    assert "line 1" in printed and "<image>" in printed
    sides = [row | {"front": "img/0.png", "back": "img/0.png"}]
    assert "images=front+back" in refused(sides) and len(seen(sides, columns="images=front+back")[0][1]) == 2
    shutil.copy(image, tmp_path / "img/scan")
    tiny.write_rows(tmp_path / "img/metadata.jsonl", [row | {"file_name": "scan"}])
    assert seen(tmp_path / "img") == seen([row | {"image": "img/0.png"}])
    for photo in (image.read_bytes(), {"bytes": image.read_bytes(), "path": None}):
        datasets.Dataset.from_list([row | {"photo": photo}]).to_parquet(tmp_path / "a.parquet")
        assert "vision-language" in train("sft", 2, dataset_name=tmp_path / "a.parquet", dry_run=True)


def test_a_tools_result_may_be_an_image(image, tokens, vision_models):
    source = {"type": "base64", "data": base64.b64encode(image.read_bytes()).decode()}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
    turns = [tiny.turn("user", ASKED), tiny.turn("assistant", [call]), tiny.turn("user", [result]), ANSWER]
    [record] = tokens([{"messages": turns}], model_name_or_path=vision_models("qwen3_vl"), max_length=None)
    assert len(record["image_files"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_data_set_holds_its_images_and_names_no_local_file(streaming, image, hub, seen, train, vision_models):
    row, file = {"question": ASKED, "answer": "red"}, image.with_suffix(".parquet")
    for name, stored in {"whole": {"bytes": image.read_bytes()}, "paths": {"path": str(image)}}.items():
        rows = datasets.Dataset.from_list([row | {"image": {"bytes": None, "path": None} | stored}])
        rows.cast_column("image", datasets.Image()).to_parquet(file)
        hub.repos[f"me/{name}-{streaming}"] = {"main": {"README.md": b"", "train.parquet": file.read_bytes()}}
    assert seen(f"me/whole-{streaming}", streaming=streaming)[:1] == seen([row | {"image": "img/0.png"}])
    options = {"model_name_or_path": vision_models("gemma3"), "streaming": streaming, "dry_run": True}
    assert str(image) in train("sft", 2, dataset_name=f"me/paths-{streaming}", **options)
