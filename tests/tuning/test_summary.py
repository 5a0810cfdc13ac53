"""Each figure under `tune`'s tables is worked out again from the tables as they are printed."""

import random
import re

import pytest

from mtplx.cli import main
from mtplx.commands.tune import _print
from mtplx.tuning.results import table_row
from tests.support.in_terminal import in_terminal

FIGURE = r"(\d+\.\d\d)x"
NOTHING_ELSE = {"matmul_rows": [], "draft_vocab": 0, "reads_confidences": False}


def random_row(rng, plain_tok_s, speedup=None, **keys):
    speedup = speedup or rng.choice([rng.uniform(0.3, 4), rng.uniform(0.99, 1.01)])
    row = {"speedup": speedup, "speedup_low": speedup * 0.9, "speedup_high": speedup * 1.1}
    return table_row(row, plain_tok_s) | keys


def random_report(rng):
    """A new tuning's or a stored one, whose own `speedup` and tok/s may disagree with its rows."""
    plain_tok_s, deepest = rng.uniform(5, 200), rng.randint(3, 8)

    def row(**keys):
        return random_row(rng, rng.choice([plain_tok_s, rng.uniform(5, 200)]), **keys)

    rows = [random_row(rng, plain_tok_s, 1.0, depth=0)]
    rows += [row(depth=depth, p_min=rng.choice([0, 0.4])) for depth in range(1, 1 + deepest)]
    report = {
        **NOTHING_ELSE,
        "conclusive": True,
        "candidates": rows,
        "depth": rng.randint(0, deepest),
        "speedup": rng.uniform(0.3, 4),
        "gated_depth": rng.choice([0, 12]),
    }
    optional = {
        "static": rng.choice([rows[3], row(depth=3, p_min=0)]),
        "gated": row(depth=12),
        "auto": row(depth=rng.choice([12, 15])),
        "mlx_lm": row(interleaved=True),
    }
    return report | {key: value for key, value in optional.items() if rng.random() < 0.7}


def random_race(rng):
    own_tok_s = rng.uniform(5, 200)
    rows = [random_row(rng, own_tok_s, 1.0, drafter=None, type="draft-mtp")]
    rows += [random_row(rng, own_tok_s, drafter=f"them/{n}", type="draft-dflash") for n in "ab"]
    winner = rng.choice(rows)["drafter"]
    return {"conclusive": True, "winner": winner, "rows": rows, "skipped": []}


def read_table(text):
    """The speedup of each row, by its first two cells. Its tok/s must agree with that."""
    speeds = {}
    for line in text.splitlines()[1:]:
        cells = re.split(r"  +", line)
        column = next(index for index, cell in enumerate(cells) if re.match(FIGURE, cell))
        assert (cells[0], cells[1]) not in speeds
        tok_s, speedup = cells[column - 1].split()[0], cells[column].partition("x")[0]
        speeds[cells[0], cells[1]] = float(tok_s), float(speedup)
    base = next(iter(speeds.values()))[0]
    for tok_s, speedup in speeds.values():
        assert tok_s == pytest.approx(base * speedup, abs=0.051 * (1 + speedup) + 0.0056 * base)
    return {key: speedup for key, (_, speedup) in speeds.items()}


def check_depths(table, summary):
    speedups = read_table(table)
    by_mode = {mode: speedup for (mode, _), speedup in speedups.items()}
    by_depth = {depth: each for (mode, depth), each in speedups.items() if mode in ("ar", "mtp")}
    tuned = by_depth[re.search(r"Depth = (\d+)", summary)[1]]
    over = max(1, by_mode.get("mlx-lm", 1))
    assert ("Gain over mlx-lm" in summary) == (over > 1)
    expected = [tuned / over]
    if "auto" in by_mode:
        expected.append(by_mode["auto"] / over)
    if found := re.search(r"depth (\d+) without tuning", summary):
        untuned = speedups.get(("untuned", found[1]), by_depth[found[1]])
        expected += [tuned / untuned, tuned, untuned]
    if (highest := max(by_depth.values())) > tuned:
        expected.append(highest)
        assert by_depth[re.search(r"Depth (\d+) shows", summary)[1]] == highest
    if found := re.search(r"auto may draft (up to \d+)", summary):
        assert ("auto", found[1]) in speedups
    assert re.findall(FIGURE, summary) == [f"{each:.2f}" for each in expected]


def check_drafters(table, summary):
    speedups = {name: speedup for (name, _), speedup in read_table(table).items()}
    winner = re.search(r"Drafter = (\S+)", summary)[1]
    expected = [speedups[winner]] if winner in speedups else []
    rivals = list(speedups.values())[1:]
    if max(rivals) > speedups.get(winner, 1):
        expected.append(max(rivals))
    assert re.findall(FIGURE, summary) == [f"{each:.2f}" for each in expected]


def test_every_figure_follows_from_the_printed_tables(capsys):
    rng = random.Random(0)
    for _ in range(100):
        _print(random_report(rng), as_json=False, race=random_race(rng))
        parts = capsys.readouterr().out.split("\n\n")
        check_depths(*parts[:2])
        check_drafters(*parts[2:])


@pytest.mark.usefixtures("simulated")
def test_a_real_tuning_and_its_stored_profile_on_a_terminal(config, checkpoint, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    arguments = ["tune", str(checkpoint()), "--budget", "20"]
    for remark in ("without tuning", "--retune measures again"):
        shown = in_terminal(lambda: main.main(arguments, standalone_mode=False))
        assert remark in shown
        text = re.sub(r"\x1b\[[\d;?]*\w", "", shown)
        check_depths(*text[text.index("mode  ") :].split("\n\n"))
