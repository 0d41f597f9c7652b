"""Every node conformance case that ships with onnx."""

import fnmatch

from nodewise.engine.ops.registry import OPERATORS
from tests.support import conformance

EXPECTED_FAILURES = {
    "test_bernoulli*": "The expected values are one random draw.",
    "test_logsoftmax_small_log_probability_float64_*_expanded": "The graph takes log(1 + 1e-17), which is 0.",
    "test_logsoftmax_small_log_probability_float64_*_expanded_ver18": "The same.",
    "test_dft_inverse": "The expected values hold 1.9e-7 of float32 noise where the result is 0, and atol is 1e-7.",
    "test_dft_inverse_opset19": "As test_dft_inverse.",
    "test_dynamicquantizelinear_expanded": "A quotient is a tie in float32, and just short of one in float64.",
    "test_attention_4d_causal_fp16_expanded": "Two values are two float16 steps from the expected ones.",
    "test_averagepool_3d_*_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the cells by which ceil_mode overhangs, and onnxruntime does not. The check accepts both."
    ),
}
# These have tests of their own.
WITHOUT_A_CASE = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Affine", "ConstantFill", "Crop", "DynamicSlice", "GivenTensorFill", "ImageScaler", "ParametricSoftplus"),
    *("Scale", "ScaledTanh", "SimplifiedLayerNormalization", "GlobalLpPool", "MaxRoiPool"),
    *("ConcatFromSequence", "Optional", "SequenceAt", "SequenceConstruct", "SequenceErase"),
}


def test_exactly_the_expected_cases_fail_and_every_operator_passes_some(device):
    cases, failed, proven = conformance.cases(), {}, set()
    for name, case in cases.items():
        try:
            conformance.run_case(case, device)
        except AssertionError as error:
            failed[name] = str(error)[:300]
        else:
            proven.update(node.op_type for node in case.model.graph.node)
    expected = {name for pattern in EXPECTED_FAILURES for name in fnmatch.filter(cases, pattern)}
    assert {name: error for name, error in failed.items() if name not in expected} == {}
    assert set(failed) == expected
    assert {name for domain, name in OPERATORS if not domain} - proven <= WITHOUT_A_CASE
    print(f"{len(cases) - len(failed)} of {len(cases)} cases pass")
