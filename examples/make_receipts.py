"""Draw pictures of receipts, each with a question whose answer is the receipt's shop, date and total as JSON.

    python examples/make_receipts.py FOLDER [NUMBER_OF_TRAIN_ROWS]

Each split is a subfolder of images with a metadata.jsonl. The test receipts are from other shops than the train ones.
"""

import json
import random
import sys
from datetime import date, timedelta
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

# A shop is called by a name and a trade, as in "Oak Bakery".
TEST_NAMES = ["Oak", "River", "Hill", "Maple", "Harbour", "Sunny"]
TRAIN_NAMES = [
    "North", "Green", "Castle", "Bridge", "Willow", "Stone", "Meadow", "Corner", "Garden", "Silver", "Market", "Lake",
    "Forest", "Valley",
]  # fmt: skip
TRADES = ["Bakery", "Grocer", "Cafe", "Store", "Deli", "Kiosk"]
ITEMS = ["Bread", "Milk", "Tea", "Apples", "Cheese", "Soap", "Rice", "Eggs", "Coffee", "Juice"]
QUESTION = "Give this receipt's shop, date and total as JSON."

DEFAULT_TRAIN_ROWS = 160
MAX_TEST_ROWS = 40

# These are in pixels.
IMAGE_SIZE = 384
TOP_MARGIN = 20
LINE_HEIGHT = 48


def format_amount(cents: int) -> str:
    return f"{cents / 100:.2f}"


def draw_lines(rng: random.Random, lines: list[tuple[str, str]]) -> Image.Image:
    """Return a slightly rotated picture of the lines. Each line has a text on the left and an amount on the right."""
    paper_colour = tuple(rng.randrange(225, 256) for _ in range(3))
    font = ImageFont.load_default(rng.randint(30, 36))
    side_margin = rng.randint(15, 40)

    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), paper_colour)
    pen = ImageDraw.Draw(image)
    for number, (text, amount) in enumerate(lines):
        top = TOP_MARGIN + LINE_HEIGHT * number
        pen.text((side_margin, top), text, "black", font)
        pen.text((IMAGE_SIZE - side_margin, top), amount, "black", font, anchor="ra")  # "ra" aligns it right.
    return image.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="grey")


def make_receipt(rng: random.Random, shop_names: list[str]) -> tuple[Image.Image, dict[str, str]]:
    """Return the picture of a random receipt, and the fields that a model should read from it.

    Copying isn't enough: the date is printed day first but answered in ISO format, and the total isn't the last amount.
    """
    shop = f"{rng.choice(shop_names)} {rng.choice(TRADES)}"
    day = date(2024, 1, 1) + timedelta(days=rng.randrange(1000))
    items = rng.sample(ITEMS, rng.randint(1, 3))
    cents_by_item = {item: rng.randrange(50, 2500) for item in items}
    total = sum(cents_by_item.values())
    cash = (total // 1000 + 1) * 1000  # The customer pays with the next multiple of 10.00.

    lines = [(shop, ""), (f"{day:%d/%m/%Y}", "")]
    lines += [(item, format_amount(cents)) for item, cents in cents_by_item.items()]
    lines += [("TOTAL", format_amount(total)), ("Cash", format_amount(cash))]
    fields = {"shop": shop, "date": day.isoformat(), "total": format_amount(total)}
    return draw_lines(rng, lines), fields


def write_split(folder: Path, rng: random.Random, shop_names: list[str], row_count: int) -> None:
    """Write numbered pictures of receipts, and a metadata.jsonl that has a row for each."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.jsonl").open("w") as file:
        for number in range(row_count):
            image, fields = make_receipt(rng, shop_names)
            image.save(folder / f"{number}.png")
            row = {"file_name": f"{number}.png", "question": QUESTION, "answer": json.dumps(fields)}
            file.write(json.dumps(row) + "\n")


def main() -> None:
    folder = Path(sys.argv[1])
    train_rows = int(sys.argv[2]) if len(sys.argv) > 2 else DEFAULT_TRAIN_ROWS
    rng = random.Random(0)
    write_split(folder / "test", rng, TEST_NAMES, min(train_rows, MAX_TEST_ROWS))
    write_split(folder / "train", rng, TRAIN_NAMES, train_rows)


if __name__ == "__main__":
    main()
