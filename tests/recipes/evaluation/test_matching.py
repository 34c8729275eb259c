"""`exact_match` pays for right answers only, and for all that TRL's `accuracy_reward` finds."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from trl.rewards import accuracy_reward

from recipes.scoring.matching import is_exact_match

WRONG = [
    (r"\boxed{168:2}", "84"), (r"\boxed{\gcd(12,18)}", "6"), (r"\boxed{Mary}", r"\boxed{Army}"),
    ("#### 10:30", "#### 5:15"), ("#### 5 kg", "#### 5 g"), ("5 million", "5"), ("1e3", "1"), ("It is 1e3.", "1"),
    ("About 5 million people.", "5"), (r"\boxed{5 \text{ million}}", "5"), ("答案是5万。", "5"), ("It costs 5k.", "5"),
    (r"\boxed{5\text{ cm}}", r"\boxed{5\text{ m}}"), (r"\boxed{\text{no}}", r"\text{on}"), (r"\boxed{-5}", "5"),
    (r"\boxed{Mary Smith}", r"\boxed{Army Smith}"), ("#### 2024-03-09", "#### 2024-09-03"), ("It is -5.", "5"),
    (r"\boxed{3} or \boxed{4}", "4"), ("#### 2x+1", "#### 2x+5"), ("#### 1e5", "#### 1e6"), (r"\boxed{2x}", "2"),
    ('{"category": "bug", "priority": 2}', '{"category": "billing", "priority": 2}'), ('{"a": true}', '{"a": 1}'),
    ('{"a": "X"}', '{"a": "x"}'), ("SELECT a FROM t LIMIT 10", "SELECT b FROM u LIMIT 10"), ("tier 2", "level 2"),
    ("7", "007"), ("0.0000001", "0.0000002"), ("#### Summary\nNo.", "#### Summary\nYes."), ("a-b", "-b+a"),
    (r"\boxed{(2,1)}", "(1,2)"), (r"\boxed{[1,2)}", "[1,2]"), (r"\boxed{0.33}", r"\frac{1}{3}"), ("At 7:30.", "30"),
    (r"\boxed{\sqrt{3}}", r"\sqrt{2}"), (r"\boxed{", "1"), (r"\boxed{}", "0"), ("", "0"), ("It is x2.", "2"),
    (r"So $\sqrt{84}$.", "84"), (r"So $2^{84}$.", "84"), (r"It is $84\pi$.", "84"), (r"\boxed{5!}", "120"),
    (r"\boxed{2^{10}}", "1024"), (r"\boxed{2xy}", "2"), (r"It is $\frac{\pi}{2}$", "2"), ("It is 12 500", "500"),
    *((answer, "5") for answer in ("sqrt(5)", r"\log 5", "x < 5", "5²", "5B", "It is \u20135", "$n + 5$", "3 or 5")),
    ("It is 2 1/2", "0.5"), ("A: 3 apples\nB: 4 apples\nSo 7", "3"),
]  # fmt: skip
RIGHT = [
    ("答案是42。", "42"), ("-$5", "-5"), (r"\boxed{B}", "B"), ("<answer>7</answer>", "7"), (" Billing\n", "billing"),
    (r"So \boxed{\frac{1}{2}}", r"\frac{1}{2}"), ('{"b":[1.0],"a":"x"}', '{"a": "x", "b": [1]}'), ("1e3", "1000"),
    ("She makes 9 * 2 = $<<9*2=18>>18 a day.", "18"),
    ("So it is 1,200.", "1200"), (r"\boxed{0.5}", r"Thus \boxed{\frac{1}{2}}."), ("#### 1/4", "#### 0.25"),
    ("So:\n#### Paris", "#### Paris"), ("So:\n#### 3:30", "#### 3:30"), ("#### 5 kg", "#### 5"), ("It is 5 kg.", "5"),
    ("#### 5 million", "#### 5 million"), (r"\boxed{(B)}", "B"), ("It is 50%.", "50"), ("It takes 5 minutes.", "5"),
    ("It is 5 pies.", "5"), (r"It is $\frac{3}{4}$.", "3/4"), ("Answer: 14 tickets.", "14"),
    ("#### **Step 1**: add\nso \\boxed{42}", "42"), ("#### 1) Add\nso \\boxed{42}", "42"), ("7", '["7"]'),
    (r"So $x \approx 5$.", "5"), ("3 + 2 -> 5", "5"), (r"It is \textbf{5}.", "5"),
]  # fmt: skip
# What a solution boxes, and the reference as a maths set would store it.
BOXED = [
    (r"\dfrac{3}{4}", r"\frac{3}{4}"), (r"\frac34", r"\frac{3}{4}"), ("0.75", r"\frac{3}{4}"), ("3/4", "0.75"),
    (r"-\frac{2}{3}", r"\frac{-2}{3}"), (r"\frac{6}{8}", r"\frac{3}{4}"), ("0.333333", r"\frac{1}{3}"),
    (r"2\sqrt{2}", r"\sqrt{8}"), (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}"), (r"3\sqrt2", r"3\sqrt{2}"),
    (r"\frac{\pi}{2}", r"\pi/2"), (r"4\pi", r"4 \pi"), ("1+x^2", "x^2+1"), ("(x+1)^2", "x^2+2x+1"), ("3i+2", "2+3i"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\frac{\pi}{2})"), (r"(-\infty, 3]", r"(-\infty,3]"), ("[2, 5]", "[2,5]"),
    (r"\{2,1\}", r"\{1,2\}"), ("3, -1", "-1,3"), ("x = 5", "5"), ("5", "x=5"), ("y = 3 + 2x", "y=2x+3"),
    (r"90^\circ", "90"), ("90", r"90^\circ"), (r"10{,}080", r"10,\!080"), ("10080", r"10,\!080"), (r"\$18.90", "18.9"),
    (r"25\%", "25"), (r"25\%", "0.25"), (r"12\text{ cm}", "12"), ("12", r"12\text{ cm}^2"), (".5", "0.50"),
    (r"\text{(C)}", r"\text{C}"), ("Evelyn", r"\text{Evelyn}"), (r"2\frac{1}{2}", r"\frac{5}{2}"), ("52_8", "52_{8}"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"), ("q - p", "-p+q"),
    (r"(0,1) \cup (2,3)", r"(2,3) \cup (0,1)"), (r"1.5 \times 10^{3}", "1500"), ("2yx", "2xy"),
    (r"1 \pm \sqrt{5}", r"1\pm\sqrt5"), (r"\sqrt{3}+1", r"1+\sqrt{3}"), (r"\frac{a+b}{2}", r"\frac{b+a}{2}"),
    (r"\cot x", r"\cot(x)"), ("5.0", "5"), (r"\frac{11}{2}", "5.5"), (r"x \in [-2, 7]", "[-2,7]"), ("3:2", "3:2"),
]  # fmt: skip


@pytest.mark.parametrize(("answer", "reference"), WRONG)
def test_a_wrong_answer_is_not_paid(answer, reference):
    assert not is_exact_match(answer, reference)


@pytest.mark.parametrize(("answer", "reference"), RIGHT)
def test_a_right_answer_is_found(answer, reference):
    assert is_exact_match(answer, reference)


def test_it_finds_the_right_answers_that_trl_finds():
    solutions = [(rf"Take 3 from 7. So the answer is $\boxed{{{value}}}$.", reference) for value, reference in BOXED]
    by_trl = [pair for pair in solutions if accuracy_reward([[{"content": pair[0]}]], [pair[1]]) == [1]]
    assert len(by_trl) > 20 and [pair for pair in solutions if not is_exact_match(*pair)] == []


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        *(
            (text, True)
            for text in ("3 and 4\n#### 1200", r"so \boxed{1200}, from 5", "It is $1,200.00.", "#### $1,200")
        ),
        *((text, True) for text in ("#### Step 1\n#### 2. Add them\n#### 1200", "#### 1200 apples.\n#### 7")),
        *((text, True) for text in ("#### 1000 + 200 = 1200", "A: 3 boxes of 400 make 1200.\n#### 1200")),
        *((text, False) for text in ("1200 - 1\n#### 1199", "#### Step 1200\nso \\boxed{42}", "#### 1200.5")),
        *((text, False) for text in (r"#### 1200\sqrt{3}", "#### 1200x+1", "#### 1200:30", "#### 1200e5")),
        *((text, False) for text in ("A: 1200 boxes and 4 more make 1204.", r"#### \frac{2400}{2}")),
        ("so 3 * 400\nA: 1200", True),
    ],
)
def test_final_answers(answer, is_right):
    assert is_exact_match(answer, "5 * 240 = 1200\n#### 1,200") == is_right


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        *((text, False) for text in ("To add 80 + 4, we", "80+4", "It is 90 - 6.", "42 * 2", "168 / 2", "80 + 84")),
        *((text, False) for text in (r"\boxed{80 + 4}", "#### 80 + 4", "80 + 4 = 80 + 4", r"\boxed{\frac{168}{2}}")),
        *((text, False) for text in ("84 = 80 + 5", "x = 80 + 4", "80 + 4 =", "$80 + (4)$", r"$42 \times 2$")),
        *((text, True) for text in ("It is **84**.", "**Answer: 84**", r"\boxed{84^\circ}", "84 = 80 + 4")),
        *((text, True) for text in ("80 + 4 = 84", "80 + 4 is 84.", "$80 + 4 = 84$", r"\boxed{84}", "90 - 6 = 84.0")),
    ],
)
def test_repeating_the_sum_is_not_its_result(answer, is_right):
    assert is_exact_match(answer, "84") == is_exact_match(answer, "so\n#### 84") == is_right


@pytest.mark.slow
def test_a_hostile_or_huge_answer_comes_to_an_end_on_any_thread(monkeypatch):
    assert is_exact_match(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")  # which starts the library's process
    monkeypatch.setattr(importlib.import_module("trl.rewards.accuracy_rewards"), "GRADE_TIMEOUT", 2)
    huge = [piece * 1_000_000 for piece in ("9", "1 ", "1+", "{", r"\boxed{", "#### ", "[", "<answer>", "1,", "1 ) ")]
    with ThreadPoolExecutor() as pool:
        for answer in [*huge, "1e999999999", r"\boxed{9^{9^{9^{9^{9}}}}}"]:
            for reference in ("7", r"\sqrt{2}"):
                assert not pool.submit(is_exact_match, answer, reference).result(120)
