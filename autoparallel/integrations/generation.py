"""Subclasses of Optimum's generation models that keep their KV cache on the ranks."""

from typing import Any

from optimum.onnxruntime import (
    ORTModelForCausalLM,
    ORTModelForSeq2SeqLM,
    ORTModelForSpeechSeq2Seq,
    ORTModelForVision2Seq,
)
from optimum.onnxruntime.modeling_seq2seq import ORTDecoderForSeq2Seq, ORTModelForWhisper
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from autoparallel.integrations.decoding import CachedDecoder, RemoteCache


class _ReorderCacheMixin:
    @staticmethod
    def _reorder_cache(past_key_values: RemoteCache, beam_idx: Any) -> RemoteCache:
        past_key_values.reorder_cache(beam_idx)
        return past_key_values


class SplitModelForCausalLM(_ReorderCacheMixin, ORTModelForCausalLM):
    split_decoder: CachedDecoder

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        past_key_values: Any = None,
        position_ids: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        logits, cache = self.split_decoder.run_step(inputs, past_key_values, last_only=logits_to_keep == 1)
        next_cache = None if use_cache is False else cache
        return CausalLMOutputWithPast(logits=logits[:, -logits_to_keep:], past_key_values=next_cache)


class _SplitDecoder(ORTDecoderForSeq2Seq):
    split_decoder: CachedDecoder

    def forward(self, input_ids: Any, past_key_values: Any = None, use_cache: bool | None = None, **inputs: Any) -> Any:
        inputs["input_ids"] = input_ids
        logits, cache = self.split_decoder.run_step(inputs, past_key_values, last_only=False)
        return Seq2SeqLMOutput(logits=logits, past_key_values=None if use_cache is False else cache)


class _SplitDecoderMixin(_ReorderCacheMixin):
    _ort_decoder_class = _SplitDecoder


class SplitModelForSeq2SeqLM(_SplitDecoderMixin, ORTModelForSeq2SeqLM):
    pass


class SplitModelForSpeechSeq2Seq(_SplitDecoderMixin, ORTModelForSpeechSeq2Seq):
    pass


class SplitModelForWhisper(_SplitDecoderMixin, ORTModelForWhisper):
    pass


class SplitModelForVision2Seq(_SplitDecoderMixin, ORTModelForVision2Seq):
    pass


SPLIT_MODEL_CLASSES = {
    ORTModelForCausalLM: SplitModelForCausalLM,
    ORTModelForSeq2SeqLM: SplitModelForSeq2SeqLM,
    ORTModelForSpeechSeq2Seq: SplitModelForSpeechSeq2Seq,
    ORTModelForWhisper: SplitModelForWhisper,
    ORTModelForVision2Seq: SplitModelForVision2Seq,
}
