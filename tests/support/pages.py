"""Read a report's page: in headless Chromium, or only its embedded data."""

import csv
import io
import json
import re
import shutil
from html import unescape
from pathlib import Path

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def launch_chromium(playwright):
    """Start the machine's own Chromium, which can reach no host but this one. Return None if there is none."""
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    return program and playwright.chromium.launch(executable_path=program, args=[only_loopback])


def page_data(path):
    """The JSON that the page's script shows."""
    found = re.search(r'<script id="data" type="application/json">(.*?)</script>', Path(path).read_text(), re.DOTALL)
    return json.loads(found[1])


def page_text(path):
    """What the page shows without its script, on one line."""
    html = re.sub(r"(?s)<(script|style)\b.*?</\1>", "", Path(path).read_text())
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def shown_lines(page):
    """The line number of each row that the page shows now, in order."""
    return [int(re.search(r"line (\d+)", text)[1]) for text in page.locator(".row h4").all_text_contents()]


def save_csv(page, path):
    """Press the page's button, and return the saved file's lines as dicts, with their cells as they are in the file."""
    with page.expect_download() as download:
        page.get_by_role("button", name="Save as CSV").click()
    download.value.save_as(path)
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))
