from engine.errors import Unsupported
from engine.ops.registry import OPERATORS
from tests.support import conformance

CANNOT_PASS = {
    "test_bernoulli": "The expected values are one random draw.",
    "test_logsoftmax_small_log_probability_float64": "The expanded graph takes log(1 + 1e-17), which is 0 in float64.",
    "ceil_mode_is_True": "It counts the cells by which ceil_mode overhangs. The check accepts both answers.",
}


def known_failure(name):
    if name.endswith("count_include_pad_is_1_ceil_mode_is_True"):
        return CANNOT_PASS["ceil_mode_is_True"]
    return next((why for start, why in CANNOT_PASS.items() if name.startswith(start) and "expanded" in name), None)


def test_no_case_gives_a_wrong_value_and_every_operator_passes_some(device):
    """A case may be declined, which a report shows as `unchecked`. It may never be computed wrongly."""
    failed, proven = {}, set()
    for name, case in conformance.cases().items():
        try:
            conformance.run_case(case, device)
        except Unsupported:
            continue
        except AssertionError as error:
            failed[name] = str(error)[:300]
        else:
            assert not known_failure(name), f"{name} now passes"
            proven.update(node.op_type for node in case.model.graph.node)
    assert {name: error for name, error in failed.items() if not known_failure(name)} == {}
    random = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    assert {name for domain, name in OPERATORS if not domain} - proven == random
