"""The classical models and feature transforms of `ai.onnx.ml`. Input rows are processed independently."""

import onnx
import onnx_ir as ir

from autoparallel.ir import Op, TensorInfo
from autoparallel.ir.inference import UNKNOWN_SIZE, register_shapes
from autoparallel.rules import register_spmd_rule
from autoparallel.rules.notation import repeat_notation
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import product

ML_DOMAIN = "ai.onnx.ml"

FLOAT = ir.DataType.FLOAT

CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")

REGRESSORS = ("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor", "TreeEnsemble")

TRANSFORMS = ("Imputer", "Normalizer", "Scaler")

# The attributes hold fitted parameters. None of them makes one row depend on another.
_SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == ML_DOMAIN]
_ATTRIBUTES = " ".join(name for schema in _SCHEMAS for name in schema.attributes)


def _get_row_count(op: Op) -> Size:
    return op.shape()[0] if op.rank() > 1 else 1


@register_shapes(*CLASSIFIERS, domain=ML_DOMAIN)
def infer_classifier_shapes(op: Op) -> list[TensorInfo]:
    """The score count is unknown: it depends on the kernel for binary classifiers and for SVM votes."""
    label_dtype = ir.DataType.STRING if op.attributes.get("classlabels_strings") else ir.DataType.INT64
    return [TensorInfo(label_dtype, (_get_row_count(op),)), TensorInfo(FLOAT, (_get_row_count(op), UNKNOWN_SIZE))]


@register_shapes(*REGRESSORS, domain=ML_DOMAIN)
def infer_regressor_shapes(op: Op) -> list[TensorInfo]:
    targets = op.attributes.get("n_targets", op.attributes.get("targets", 1))
    return [TensorInfo(op.input().dtype if op.type == "TreeEnsemble" else FLOAT, (_get_row_count(op), targets))]


@register_shapes(*TRANSFORMS, domain=ML_DOMAIN)
def infer_transform_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input().dtype if op.type == "Imputer" else FLOAT, op.shape())]


@register_shapes("FeatureVectorizer", domain=ML_DOMAIN)
def infer_vectorizer_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(FLOAT, (_get_row_count(op), sum(op.attributes["inputdimensions"])))]


@register_shapes("ArrayFeatureExtractor", domain=ML_DOMAIN)
def infer_extractor_shapes(op: Op) -> list[Shape]:
    """ONNX Runtime turns a vector into a one-row matrix, unlike ONNX's shape inference."""
    return [(*(op.shape()[:-1] or (1,)), product(op.shape(1)))]


@register_spmd_rule(*CLASSIFIERS, domain=ML_DOMAIN, attributes=_ATTRIBUTES)
def build_classifier_rule(op: Op) -> str:
    return "n _ -> n, n _"


@register_spmd_rule(*REGRESSORS, *TRANSFORMS, "FeatureVectorizer", domain=ML_DOMAIN, attributes=_ATTRIBUTES)
def build_rowwise_rule(op: Op) -> str:
    return f"{repeat_notation(op.inputs, 'n _')} -> n _"


@register_spmd_rule("Binarizer", "LabelEncoder", domain=ML_DOMAIN, attributes=_ATTRIBUTES)
def build_encoder_rule(op: Op) -> str:
    return "*d -> *d"


@register_spmd_rule("OneHotEncoder", domain=ML_DOMAIN, attributes=_ATTRIBUTES)
def build_one_hot_encoder_rule(op: Op) -> str:
    return "*d -> *d _"


@register_spmd_rule("ArrayFeatureExtractor", domain=ML_DOMAIN)
def build_feature_extractor_rule(op: Op) -> str:
    return "*b _, *_ -> *b _"
