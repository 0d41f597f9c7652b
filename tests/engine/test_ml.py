"""ai.onnx.ml against onnxruntime, on generated models in the forms that exporters write."""

import numpy as np
import pytest
from onnx import numpy_helper

from nodewise.engine.checks.kernels import check_node
from nodewise.engine.errors import InputError
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.ir.graph import Node
from nodewise.engine.ops.ml.trees import MODES
from nodewise.engine.ops.registry import tensor_of
from tests.support.models import noise
from tests.support.weighted_node import ML, assert_tight, codes, computed, status_with, traced

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
X = noise(200, 5)
# Halves, so that features often equal thresholds.
STEPPED = np.rint(2 * X) / 2
WORDS = np.array([["b", "zz"], ["é", "a"]], object)


def floats(count, seed=1):
    return noise(count, seed=seed).tolist()


def forest(voter, targets, trees=6, modes=MODES[:5], weigh=lambda w: w):
    """Full trees of depth three in the old form. Each leaf votes for all of `targets`."""
    random = np.random.default_rng(0)
    tree, node = np.divmod(np.arange(15 * trees), 15)
    leaf = node >= 7
    return {
        "nodes_treeids": tree.tolist(),
        "nodes_nodeids": node.tolist(),
        "nodes_modes": np.where(leaf, "LEAF", random.choice(modes, len(node))).tolist(),
        "nodes_featureids": random.integers(0, 5, len(node)).tolist(),
        "nodes_values": (random.integers(-2, 3, len(node)) / 2).tolist(),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1).tolist(),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2).tolist(),
        "nodes_missing_value_tracks_true": random.integers(0, 2, len(node)).tolist(),
        f"{voter}_treeids": tree[leaf].repeat(len(targets)).tolist(),
        f"{voter}_nodeids": node[leaf].repeat(len(targets)).tolist(),
        f"{voter}_ids": list(targets) * 8 * trees,
        f"{voter}_weights": weigh(noise(8 * trees * len(targets), seed=3)).tolist(),
    }


def shares(weights):
    return abs(np.tanh(weights)) / 6


def assert_classifier_tight(device, op, x, status="ok", **attributes):
    """Both outputs pass. A wrong label fails, and so does a score that is off by 1/1000 of the largest."""
    node, trace = traced(device, ML, op, x, outputs=2, **attributes)
    honest = check_node(node, trace)
    assert honest.status == status, honest.reason
    labels, scores = trace.arrays["y0"].copy(), trace.arrays["y1"].copy()
    known = next(names for key, names in attributes.items() if key.startswith("classlabels"))
    labels[4] = next(name for name in known if name != labels[4])
    scores[4, 0] += 1e-3 * abs(scores).max()
    assert [status_with(node, trace, labels), status_with(node, trace, scores, output=1)] == ["wrong"] * 2


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tree_regression_with_missing_values(device, aggregate, targets, dtype):
    x = np.where(X > 1.5, np.nan, STEPPED).astype(dtype)
    settings = {"n_targets": targets, "aggregate_function": aggregate, "base_values": floats(targets)}
    assert_tight(device, ML, "TreeEnsembleRegressor", x, **settings, **forest("target", range(targets)))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, -1, 3]}, {"classlabels_strings": ["b", "a", "c"]}])
def test_tree_classification(device, transform, labels):
    settings = {"post_transform": transform, "base_values": floats(3), **forest("class", range(3), modes=MODES[:6])}
    assert_classifier_tight(device, "TreeEnsembleClassifier", STEPPED, **labels, **settings)


@pytest.mark.parametrize(("voted", "base"), [(0, {}), (0, {"base_values": [0.125]}), (1, {})])
@pytest.mark.parametrize(("transform", "weigh"), [("NONE", shares), ("NONE", np.positive), ("LOGISTIC", np.positive)])
def test_trees_with_one_score_for_two_classes(device, voted, base, transform, weigh):
    settings = {"post_transform": transform, **base, **forest("class", [voted], weigh=weigh)}
    assert_classifier_tight(device, "TreeEnsembleClassifier", STEPPED, classlabels_int64s=[4, 9], **settings)


@pytest.mark.parametrize("unclear", [{"post_transform": "SOFTMAX"}, {"base_values": [0.5, 0.25]}])
def test_one_score_in_a_form_with_no_agreed_meaning_is_unchecked(device, unclear):
    settings = {"classlabels_int64s": [0, 1], **unclear, **forest("class", [0])}
    judgement = check_node(*traced(device, ML, "TreeEnsembleClassifier", X, outputs=2, **settings))
    assert judgement.status == "unchecked"
    assert "one score for two classes" in judgement.reason


def test_a_tree_that_names_an_absent_node_is_refused(device):
    settings = {**forest("target", [0]), "nodes_truenodeids": [99] * 90}
    with pytest.raises(InputError, match="names a node that it does not have"):
        computed(device, ML, "TreeEnsembleRegressor", X, n_targets=1, **settings)


@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_new_tree_operator_with_sets(device, aggregate, dtype):
    tensors = {
        "nodes_modes": np.array([0, 6, 3, 6], np.uint8),
        "nodes_splits": np.array([0, 0, 0.5, 0], dtype),
        "membership_values": np.array([2, -1, np.nan, 0, 1, 3, np.nan], dtype),
        "leaf_weights": noise(6, dtype=dtype),
    }
    settings = {
        "tree_roots": [0, 3],
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 0, 1],
        **{name: numpy_helper.from_array(tensor) for name, tensor in tensors.items()},
    }
    x = (2 * STEPPED).astype(dtype)
    assert_tight(device, ("ai.onnx.ml", 5), "TreeEnsemble", x, n_targets=2, aggregate_function=aggregate, **settings)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rows", [2, 4])
def test_linear_models(device, transform, rows):
    settings = {"coefficients": floats(5 * rows), "intercepts": floats(rows, 2), "post_transform": transform}
    assert_classifier_tight(device, "LinearClassifier", X, classlabels_ints=[5, 3, 8, 1][:rows], **settings)
    assert_tight(device, ML, "LinearRegressor", X, targets=rows, **settings)


@pytest.mark.parametrize(("transform", "status"), [("NONE", "ambiguous"), ("LOGISTIC", "ok")])
def test_one_linear_score_for_two_classes(device, transform, status):
    settings = {"coefficients": floats(5), "intercepts": [0.5], "post_transform": transform}
    assert_classifier_tight(device, "LinearClassifier", X, status, classlabels_ints=[5, 3], **settings)


def test_probit_over_its_whole_range(device):
    tail = np.logspace(-6.5, np.log10(0.5), 3000)
    x = np.concatenate([tail, 1 - tail, 0.5 + tail / 2]).astype(np.float32)[:, None]
    settings = {"coefficients": [1.0, 1.0], "targets": 2, "post_transform": "PROBIT"}
    assert_tight(device, ML, "LinearRegressor", x, share=2e-2, **settings)


def test_either_label_passes_on_a_tie_but_no_third(device):
    settings = {"coefficients": [1.0, 1.0, -1.0], "intercepts": [0.0] * 3, "classlabels_strings": ["a", "b", "c"]}
    node, trace = traced(device, ML, "LinearClassifier", np.ones((1, 1), np.float32), outputs=2, **settings)
    assert [status_with(node, trace, np.array([name], object)) for name in "abc"] == ["ok", "ok", "wrong"]


def machine(kernel, vectors):
    return {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 3.0], "support_vectors": floats(5 * vectors, 4)}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("calibrated", [False, True])
def test_support_vector_classification(device, kernel, classes, calibrated):
    counts, pairs = [3, 5, 2, 4][:classes], classes * (classes - 1) // 2
    settings = {
        "coefficients": floats((classes - 1) * sum(counts)),
        "rho": floats(pairs, 2),
        "vectors_per_class": counts,
    }
    settings |= {"prob_a": floats(pairs, 5), "prob_b": floats(pairs, 6)} if calibrated else {}
    labels = [5, 3, 8, 1][:classes]
    assert_classifier_tight(
        device, "SVMClassifier", X, classlabels_ints=labels, **machine(kernel, sum(counts)), **settings
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_machine_with_no_support_vectors_is_linear(device, transform):
    settings = {"coefficients": floats(15), "rho": [0.3], "kernel_params": [0.0] * 3, "post_transform": transform}
    assert_classifier_tight(device, "SVMClassifier", X, classlabels_ints=[5, 3, 8], **settings)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regression(device, kernel, one_class):
    settings = {"coefficients": floats(9), "rho": [0.3], "n_supports": 9, "one_class": one_class}
    assert_tight(device, ML, "SVMRegressor", X, **machine(kernel, 9), **settings)


LOGISTIC, TWO_CLASSES = {"post_transform": "LOGISTIC"}, {"outputs": 2, "classlabels_int64s": [0, 1]}
FAULTS = {
    "linear target skips its transform": ("LinearRegressor", X, {"coefficients": floats(5), **LOGISTIC}),
    "tree target skips its transform": (
        "TreeEnsembleRegressor",
        X,
        {"n_targets": 1, **forest("target", [0]), **LOGISTIC},
    ),
    "machine skips its transform": (
        "SVMRegressor",
        X,
        {"coefficients": floats(9), "rho": [0.3], "n_supports": 9, **machine("RBF", 9), **LOGISTIC},
    ),
    "positive votes skip their transform": (
        "TreeEnsembleClassifier",
        X,
        {**TWO_CLASSES, **forest("class", [0], weigh=shares), **LOGISTIC},
    ),
    "second of two voted classes always wins": (
        "TreeEnsembleClassifier",
        X,
        {**TWO_CLASSES, **forest("class", [0, 1], weigh=shares)},
    ),
    "second of two linear classes wins when either is positive": (
        "SVMClassifier",
        X,
        {
            "outputs": 2,
            "classlabels_ints": [0, 1],
            "coefficients": floats(10),
            "rho": [0.3],
            "kernel_params": [0.0] * 3,
        },
    ),
    "missing value takes the true branch of not-equal": (
        "TreeEnsembleRegressor",
        X * np.nan,
        {"n_targets": 1, **forest("target", [0], modes=["BRANCH_NEQ"])},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_onnxruntime_is_blamed_where_it_departs_from_the_specification(device, fault):
    op, x, attributes = FAULTS[fault]
    assert check_node(*traced(device, ML, op, x, **attributes)).status == "wrong"


@pytest.mark.parametrize(("opset", "status"), [(2, "ambiguous"), (4, "wrong")])
def test_onnxruntime_is_blamed_for_the_first_of_repeated_keys_once_the_last_is_prescribed(device, opset, status):
    settings = {"keys_int64s": [1, 1], "values_int64s": [4, 5]}
    assert (
        check_node(*traced(device, ("ai.onnx.ml", opset), "LabelEncoder", np.array([1]), **settings)).status == status
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_preparing_features(device, dtype):
    x = (3 * noise(9, 5, dtype="float64")).astype(dtype)
    x[0] = 0
    assert_tight(device, ML, "Scaler", x + 100, offset=[100.0] * 5, scale=floats(5))
    for norm in ("MAX", "L1", "L2"):
        assert_tight(device, ML, "Normalizer", x, norm=norm)
    assert_tight(device, ML, "FeatureVectorizer", x, x[:, :2], x, inputdimensions=[5, 3, 4])
    assert_tight(device, ML, "ArrayFeatureExtractor", x, np.array([[4, 0, 4]]))
    assert_tight(device, ML, "ArrayFeatureExtractor", x[1], np.array([3]))
    assert_tight(device, ML, "OneHotEncoder", x, cats_int64s=[2, -1, 0])


def test_thresholds_and_missing_values(device):
    assert_tight(device, ML, "Binarizer", STEPPED, threshold=0.5)
    holes = np.where(X > 1, np.nan, X)
    assert_tight(device, ML, "Imputer", holes, imputed_value_floats=floats(5), replaced_value_float=np.nan)
    assert_tight(device, ML, "Imputer", codes("int64", 4, 5, bits=2), imputed_value_int64s=[2**60 + 1])


@pytest.mark.parametrize(
    ("opset", "op", "x", "attributes", "want"),
    [
        (1, "LabelEncoder", WORDS, {"classes_strings": ["a", "b"]}, [[1, -1], [-1, 0]]),
        (1, "LabelEncoder", np.array([1, 5]), {"classes_strings": ["a", "b"], "default_string": "?"}, ["b", "?"]),
        (2, "LabelEncoder", WORDS[1], {"keys_strings": ["é"], "values_floats": [1.5], "default_float": 2.0}, [1.5, 2]),
        (4, "LabelEncoder", np.float32([np.nan, 1]), {"keys_floats": [np.nan], "values_int64s": [4]}, [4, -1]),
        (1, "CategoryMapper", WORDS[0], {"cats_strings": ["b"], "cats_int64s": [2**60 + 1]}, [2**60 + 1, -1]),
        (1, "OneHotEncoder", WORDS[0], {"cats_strings": ["a", "b"]}, [[0, 1], [0, 0]]),
    ],
)
def test_looking_categories_up(device, opset, op, x, attributes, want):
    assert computed(device, ("ai.onnx.ml", opset), op, x, **attributes)[0].tolist() == want
    assert_tight(device, ("ai.onnx.ml", opset), op, x, **attributes)


def test_scores_are_zipped_with_their_labels(device):
    node, trace = traced(device, ML, "ZipMap", X[:3, :2], classlabels_strings=["b", "a"])
    assert check_node(node, trace).status == "ok"
    assert status_with(node, trace, [{"a": float(b), "b": float(a)} for b, a in X[:3, :2]]) == "wrong"


@pytest.mark.parametrize(
    ("op", "given", "attributes", "want"),
    [
        ("DictVectorizer", {"c": 8.0, "a": 4.0}, {"string_vocabulary": ["a", "c", "b"]}, [4, 8, 0]),
        ("CastMap", {3: "x", 1: "y"}, {"cast_to": "TO_STRING"}, ["y", "x"]),
        ("CastMap", {3: 1.5, 1: -2.5}, {"cast_to": "TO_INT64"}, [-2, 1]),
        ("CastMap", {3: "1.5", 1: "2"}, {"map_form": "SPARSE", "max_map": 4}, [0, 2, 0, 1.5]),
    ],
)
def test_a_map_becomes_one_row(device, op, given, attributes, want):
    (result,) = evaluate(device, Node("n", op, ("x",), ("y",), attributes, "ai.onnx.ml"), [device.upload(given)])
    assert device.download(tensor_of(result)).tolist() == [want]
