import re

import pytest

from rlmenv import NumericRubric
from rlmenv.rubrics.numerals import read_number
from rlmenv.tasks import load_tasks

STATES_FIVE = r"""
The answer is 5. | 5 apples | \boxed{5} | $\boxed{5}$ | \(5\) | \[ 5 \] | $5$ | $$5$$ | **5** | *5* | `5`
_ 5 _ | **Answer:** 5 | **5** apples | **5** (five) | Answer: **5**. | 5% | 5\% | 5 % | 5 percent | $5 | \$5
\boxed{\$5} | 5 USD | 5USD | €5 | 5€ | 5 km | 5km | 5kg | 5 kg. | 5m | 5 m | 5s | 5 ms | 5th | 5° | 5°C | 5 °F
5 cm² | 5 m² | 5 km/h | 5 m/s | $5/hour | 5/day | $5 / month | 5 per day | 5 a day | 5 times | 5 times a day
5 times in the text | 5-year | a 5-year plan | 5 - the count of apples | 5 — a prime | x = 5 | n=5 | x=5.
$x = 5$ | $\alpha = 5$ | x + y = 5 | f(x) = 5 | \boxed{x=5} | \boxed{5\text{ cm}} | 5\,\text{kg} | 5\ \mathrm{m}
\text{5} | \textbf{5} | \mathbf{5} | \boxed{\text{5}} | \boxed{\textbf{5}} | \approx 5 | ≈5 | ~5 | about 5
approximately 5 | exactly 5 | I think 5 | 5, I think | 5 I think | It is 5! | The answer is 5! Done. | +5
The change is +5 | - 5 | * 5 | #### 5 | (5) | [5] | {5} | "5" | '5' | {"answer": 5} | {'n': 5} | ['5'] | 5.0
5.00 | 5e0 | 05 | Answer - 5 | Answer: 5 | A: 5 | Answer:5 | The count is 5 (five). | 5 (five) | 5(five)
five (5) | np.int64(5) | Decimal('5') | tensor(5) | FINAL(5) | <answer>5</answer> | <b>5</b> | count -> 5 | => 5
> 5 | 答案是5 | 答案是**5**个 | 5个 | 5 T-shirts | 5 p.m. | 5pm | 5 e-mails | 5 o'clock | 5 μm | 5 \Omega | 5\,\mu m
Total: 5 | There are 5 users, not counting admins. | It is not hard: 5 | There are 5 over there | 5 more apples
5 fewer | The maximum is 5 | The minimum is 5. | The log has 5 errors | 5 logs | 5 log entries | 5 sins | 5 pies
5 math books | 5 B-trees | 5 X chromosomes | 5 in total | 5 in | 5 is the answer | 5; so 5 | 5 (so, 5)
5. The answer is 5. | Answer: 5. I counted a lot. | 5 years old | page 5 | No. 5 | #5 | 5 people's | the 5's
there's 5 | it's 5 | It's -> 5 | User 5 | $5 each | 5 dollars | 5 L | 5 V | 5GB | 5 GB | \displaystyle 5
\left(5\right) | \begin{equation}5\end{equation} | a total of 5 | only 5 | just 5 | 5 x-rays | Overall 5
Moreover 5 | 5 | 5 | 5apples | 5 students or so | It isn't hard, 5 | 5 seconds | 5 and that is all
__Answer__: 5 | 5 * | 5 \\ | Answer (b): 5 | (b) 5 | b) 5 | B. 5 | 5 **apples** | 5 *a day* | **5** - a prime
5 - I counted | 5 or so | 5 (a prime) | The costs add up to 5. | It is repaid over 5 months. | Answer: 5!
A maximum of 5 users were online. | 5CHF | 5zł | 5rps | 5 t | 5 K | 5 d | Η απάντηση είναι 5 | 5 γραμμές
"""
EXPRESSIONS_AND_HEDGES = r"""
5\pi | 5 \pi | 5π | 5 π | 5pi | 5 pi | 5*pi | 5 * pi | 5*math.pi | 5x | 5 x | 5X | 5y | 5n | 5i | 5j | 5e | 5a
5t | 5xy | 5ab | 5x² | \boxed{5x} | \boxed{5\pi} | $5x$ | \boxed{5}x | 5\mathrm{i} | 5\text{ million}
5 million | 5 Million | 5M | 5 M | 5k | 5 k | 5 lakh | 5 crore | 5 thousandths | 5! | \boxed{5!} | $5!$ | (5)!
5!! | sqrt(5) | sqrt 5 | math.sqrt(5) | \sqrt{5} | \sqrt5 | \sqrt 5 | √5 | √(5) | 5\sqrt{x} | 5\sqrt{5} | 5√x
log(5) | \log 5 | \log(5) | \ln{5} | ln 5 | ln(5) | sin(5) | \sin 5 | exp(5) | e^5 | e^{5} | e**5 | x^5 | x^{5}
5^x | 5^{n} | 5**n | 5² | x+5 | x + 5 | x - 5 | x-5 | 5+x | 5 + x | 5 - x | 5-x | 5/x | 5 / x | x/5 | x / 5
\pi/5 | pi/5 | π/5 | pi*5 | x*5 | x * 5 | 5*x | 5 * x | 5 * len(x) | 5*len(x) | 5·x | 5\cdot x | 5 \times n
5×n | 5÷x | \frac{5}{x} | \frac{x}{5} | \frac{\pi}{5} | \dfrac{5}{\pi} | \binom{n}{5} | \sqrt[n]{5} | 5(x+y)
5(x) | (x+y)5 | f(5) | x_{5} | -(5) | -\boxed{5} | <5 | < 5 | >5 | x > 5 | x<5 | <=5 | >= 5 | ≤5 | ≥ 5 | \le 5
\leq 5 | \geq5 | \geq 5 | x \neq 5 | != 5 | ≠5 | ±5 | \pm 5 | +/-5 | +/- 5 | 5 < x | 5+ | 5 or more | 5 or fewer
5 at most | at least 5 | At least 5 | at least $5 | at least **5** | at least \boxed{5} | at most 5 | up to 5
over 5 | under 5 | above 5 | below 5 | more than 5 | less than 5 | no more than 5 | greater than or equal to 5
not 5 | NOT 5 | It is not 5. | It isn't 5 | not equal to 5 | cannot be 5 | anything but 5 | other than 5
5 squared | 5 cubed | 5 factorial | square root of 5 | half of 5 | twice 5 | 5 and a half | 5 times 5 | 5 x 5
5x5 | 5 plus 5 | 5 minus 5 | 5 mod 5 | 5 % 5 | 5:5 | 5 over 5 | 5 times x | 5 times pi | 5\cdot5 | 5 - 5
5 or six | five or 5 or seven | between 5 and ten | 5 to ten | 5\frac{a}{b} | 5 \theta | 5θ | 5\infty | 5 sin(x)
5sin(x) | 5sqrt(x) | 5 x + y | 5x apples | the answer is 5x. | The answer is 5 x. | 5 e | 5 i | minus 5
x minus 5 | 5 - \pi | 5 - pi | n + 5 | total + 5 | 5 + tax | \lfloor 5 \rfloor x | 5^\pi | 5 / pi | 5/(x)
**5x** | **5**x | It is over 5. | Answer: up to 5 | 5K | 5bn | 5 α
"""


def answers(table):
    return re.split(r" \| |\n", table.strip())


def test_an_answer_that_states_the_number_is_paid():
    assert [answer for answer in answers(STATES_FIVE) if NumericRubric().compare(5, answer) != 1] == []


def test_an_expression_or_a_hedge_is_not_paid():
    assert [answer for answer in answers(EXPRESSIONS_AND_HEDGES) if NumericRubric().compare(5, answer) != 0] == []


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\boxed{\frac{1}{2}}", 0.5),
        (r"$-\dfrac{3}{4}$", -0.75),
        (r"-\boxed{5}", -5),
        (r"90^\circ", 90),
        (r"2\frac{1}{2}", None),
        (r"\frac{1}{2}x", None),
        (r"\sqrt\frac{1}{2}", None),
    ],
)
def test_a_fraction_or_a_sign_is_part_of_the_number(text, number):
    assert read_number(text) == number


def test_a_task_may_expect_an_expression(tmp_path):
    (path := tmp_path / "t.csv").write_text("question,answer,context\nSpeed-up?,3x,c\n")
    assert load_tasks(path, metric="numeric")[0].expected_answer == "3x"


def test_an_expected_expression_is_matched_as_text():
    assert [NumericRubric().compare("3x", answer) for answer in ("3X", "3", "3y")] == [1, 0, 0]
