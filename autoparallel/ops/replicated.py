"""The ops that have no rule, with the reason that the summary and docs/operators.md show."""

from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.rules.registry import register_unsupported_reason

_OPS_BY_REASON = {
    "strings are not split": "RegexFullMatch StringConcat StringNormalizer StringSplit ai.onnx.ml.CategoryMapper",
    "a sequence is replicated on every rank": (
        "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
        "SequenceMap SplitToSequence"
    ),
    "an optional is replicated on every rank": "Optional OptionalGetElement OptionalHasElement",
    "a map is replicated on every rank": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap",
    "the output size of each shard would depend on its data": "NonMaxSuppression",
    "it is split only if its output is used to route rows, as in a mixture of experts": "NonZero",
    "each entry is compared with all others": "Unique",
    "a compressed image cannot be decoded in parts": "ImageDecoder",
    "it exists only below opset 11, and loading converts it to its successor": "Scatter Upsample",
    "it belongs to a prebuilt training graph; --train needs only the forward graph": (
        "ai.onnx.preview.training.Adagrad ai.onnx.preview.training.Adam ai.onnx.preview.training.Gradient "
        "ai.onnx.preview.training.Momentum"
    ),
    "ONNX Runtime cannot run it, so no rule for it could be checked": (
        "CausalConvWithState DequantizePacked GroupedMatMul LinearAttention LogCumSumExp Pack Unpack "
        "ai.onnx.preview.FlexAttention"
    ),
}
_CONTRIB_OPS_BY_REASON = {
    "strings are not split": "Tokenizer",
    "each entry is compared with all others": "BifurcationDetector DynamicTimeWarping Unique",
    "it runs a complete generation loop from a subgraph; export the decoder alone to split it": (
        "BeamSearch GreedySearch Sampling WhisperBeamSearch"
    ),
    "it holds a model that another provider has compiled": "EPContext Snpe",
    "it belongs to a prebuilt training graph; --train needs only the forward graph": (
        "BiasDropout BitmaskBiasDropout BitmaskDropout IsAllFinite TorchEmbedding"
    ),
    "exporters write the equivalent standard op, which has a rule": (
        "ExpandDims GatherND GridSample Pad QLinearConv Range Trilu"
    ),
    "its weights are packed in a kernel-specific order, which a split could corrupt": (
        "DequantizeBFP DequantizeWithOrder GatherPacked MatMulBnb4 MatMulFpQ4 MatMulPacked MoEPacked QOrderedAttention "
        "QOrderedGelu QOrderedLayerNormalization QOrderedLongformerAttention QOrderedMatMul QuantizeBFP "
        "QuantizeWithOrder"
    ),
    "it has no rule yet, and no CPU kernel to validate one against": (
        "BiasSoftmax ComplexMul ComplexMulConj ConvStateReplay DecoderAttention DecoderMaskedSelfAttention "
        "DynamicSparseAttention FusedMatMulActivation GatedDeltaNetStateReplay GatedRelativePositionBias GemmFloat8 "
        "GemmaRotaryEmbedding HyperConnectionLowRankMix Irfft LongformerAttention Mamba2Verify "
        "MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight MatMulNBitsMlp MatMulNBitsQLoRA MatMulNBitsQkv "
        "MulInteger NhwcFusedConv PackedAttention PackedMultiHeadAttention PackedSparseAttentionIndexer "
        "PackedSparseAttentionIndexerMerge QLinearReduceMean RMSNormRotary ReduceSumInteger RelativePositionBias "
        "RemovePadding RestorePadding Rfft RouterGateUpProj SparseAttentionIndexer SparsePagedAttention "
        "SpeculativePrefixCommit SwiGLU"
    ),
    "it has no rule yet": (
        "AttnLSTM BranchwiseRMSNorm CDist ConvTransposeWithDynamicPads CropAndResize DecoderMaskedMultiHeadAttention "
        "EngramGate GatedDeltaNet HyperConnectionPostMix HyperConnectionPreMix Inverse MatMulInteger16 "
        "MaxpoolWithMask MoEGroupRouter MurmurHash3 NGramHashMapping NGramRepeatBlock NhwcMaxPool SampleOp ScaledSiLU "
        "SparseAttention SparseToDenseMatMul UnfoldTensor VarlenCausalConvWithState VarlenNGramHashMapping "
        "WordConvEmbedding"
    ),
}
for _default_domain, _table in ((CONTRIB_DOMAIN, _CONTRIB_OPS_BY_REASON), ("", _OPS_BY_REASON)):
    for _reason, _names in _table.items():
        for _name in _names.split():
            _domain, _, _op_type = _name.rpartition(".")
            register_unsupported_reason(_op_type, _domain or _default_domain, _reason)
