"""Digits that are lost although every node is right, and the user's budgets."""

import numpy as np
import pytest

from nodewise.engine.checks.budget import breach
from nodewise.engine.request import Budget
from tests.support.models import noise, parse, report_on, write_case


@pytest.mark.parametrize(
    ("body", "culprit", "cause"),
    [
        ("a = Add (x, big)  s = Mul (a, a)  m = Mul (big, big)  [it] d = Sub (s, m)  y = Neg (d)", "it", "cancel"),
        ("a = Add (x, tiny)  [it] g = Greater (a, x)  y = Where (g, x, big)", "it", "threshold"),
    ],
)
def test_the_node_that_amplifies_rounding_is_noted(device, tmp_path, body, culprit, cause):
    proto = parse(f"(float[64] x) => (float[64] y) {{ {body} }}", big=np.float32(1e6), tiny=np.float32(1e-12))
    report = report_on(*write_case(tmp_path, proto, x=noise(64)), device=device)
    (note,) = report.findings
    assert (report.verdict, note.kind, note.nodes, cause in note.message) == ("pass", "precision", [culprit], True)


@pytest.mark.parametrize(
    ("budget", "got", "held"),
    [
        (Budget(top_k=1), [[0.0, 9.0, 1.0], [5.0, 4.0, 0.0]], True),
        (Budget(top_k=1), [[0.0, 9.0, 1.0], [4.0, 5.0, 0.0]], True),  # The right scores of the second row tie.
        (Budget(top_k=1), [[0.0, 1.0, 9.0], [5.0, 4.0, 0.0]], False),
        (Budget(top_k=2), [[0.0, 1.0, 9.0], [5.0, 4.0, 0.0]], True),
        (Budget(top_k=2), [[0.0, np.nan, 9.0], [5.0, 4.0, 0.0]], False),
        (Budget(min_snr=39), [[1.01, 3.03, 2.02], [2.02, 2.02, 1.01]], True),
        (Budget(min_snr=41), [[1.01, 3.03, 2.02], [2.02, 2.02, 1.01]], False),
        (Budget(min_snr=0), [[1.0, 3.0, np.inf], [2.0, 2.0, 1.0]], False),
        (Budget(min_snr=0), [[1.0, 3.0, 2.0]], False),
    ],
)
def test_a_budget_holds_or_is_breached(device, budget, got, held):
    got, want = (device.upload(np.array(rows)).data for rows in (got, [[1.0, 3.0, 2.0], [2.0, 2.0, 1.0]]))
    assert (breach(device.xp, budget, got, want) is None) == held
