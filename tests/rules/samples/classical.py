"""The ops of ai.onnx.ml, few of which have ONNX node tests."""

from onnx import helper

from tests.support.onnx_cases import Sample

LABELS = "int64[5] label, float[5,N] o"
TREE = (
    "nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[1,0,0], nodes_values=[0.1,0.0,0.0], "
    'nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]'
)
SVM = 'kernel_type="RBF", kernel_params=[0.5,0.0,3.0], support_vectors=[1.0,2.0,-1.0,0.5], coefficients=[1.0,-2.0]'


def make_ml_sample(call, inputs="float[5,2] a", outputs="float[5,N] o"):
    names = ", ".join(output.split()[-1] for output in outputs.split(", "))
    result = Sample.parse(f"({inputs}) => ({outputs}) {{ {names} = ai.onnx.ml.{call} }}")
    result.model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return result


SAMPLES = [
    make_ml_sample(
        "LinearClassifier<coefficients=[1.0,-2.0], intercepts=[0.5], classlabels_ints=[3,7]>(a)", outputs=LABELS
    ),
    make_ml_sample(
        f"SVMClassifier<{SVM}, rho=[0.1], vectors_per_class=[1,1], classlabels_ints=[0,1]>(a)", outputs=LABELS
    ),
    make_ml_sample(
        f"TreeEnsembleClassifier<{TREE}, class_treeids=[0,0], class_nodeids=[1,2], class_ids=[0,1], "
        "class_weights=[1.0,1.0], classlabels_int64s=[0,1]>(a)",
        outputs=LABELS,
    ),
    make_ml_sample("LinearRegressor<coefficients=[1.0,-2.0,3.0,4.0], intercepts=[0.5,1.0], targets=2>(a)"),
    make_ml_sample(f"SVMRegressor<{SVM}, rho=[0.1], n_supports=2>(a)"),
    make_ml_sample(
        f"TreeEnsembleRegressor<{TREE}, target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], "
        "target_weights=[2.0,3.0], n_targets=1>(a)"
    ),
    make_ml_sample("Imputer<imputed_value_int64s=[8,9], replaced_value_int64=1>(a)", "int64[5,2] a", "int64[5,2] o"),
    make_ml_sample('Normalizer<norm="L2">(a)'),
    make_ml_sample("Scaler<offset=[1.0,2.0], scale=[3.0,4.0]>(a)"),
    make_ml_sample("FeatureVectorizer<inputdimensions=[2,3]>(a, b)", "float[5,2] a, float[5,3] b"),
    make_ml_sample("LabelEncoder<keys_int64s=[0,2], values_floats=[0.5,1.5]>(a)", "int64[5,2] a"),
    make_ml_sample("OneHotEncoder<cats_int64s=[0,2]>(a)", "int64[5,2] a", "float[5,2,2] o"),
    make_ml_sample("ArrayFeatureExtractor(a, i)", "float[5,3] a, int64[2] i"),
]
