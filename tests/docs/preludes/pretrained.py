from pathlib import Path

import transformers
from transformers import AutoTokenizer, pipeline

import autoparallel as ap
from tests.support.optimum_models import WORDS, export_with_tokenizer

__all__ = ["AutoTokenizer", "pipeline"]

config = transformers.T5Config(len(WORDS), 32, 8, 64, 1, num_heads=4, decoder_start_token_id=0)
t5 = transformers.T5ForConditionalGeneration(config)
t5.generation_config.max_new_tokens = 4
export_with_tokenizer(transformers, t5, "text2text-generation-with-past", Path("t5"))
ap.partition("t5", "2", files=["encoder*", "*merged"]).save("t5.split")
