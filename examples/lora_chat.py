"""Fine-tunes a chat model with LoRA. Run it again with more STEPS, or after an interruption, and it resumes.

python examples/lora_chat.py .models/smollm2 examples/lora_chat.jsonl tuned/ STEPS
"""

import json
import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import autoparallel as ap


def encode_chats(tokenizer, chats):
    batch = tokenizer.apply_chat_template(chats, padding=True, return_dict=True, return_tensors="np")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    prompts = tokenizer.apply_chat_template([chat[:-1] for chat in chats], add_generation_prompt=True)
    positions = np.indices(ids.shape)[1]
    is_reply = (mask == 1) & (positions >= [[len(prompt)] for prompt in prompts])  # the loss is over the last message
    labels = np.where(is_reply, ids, -100)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}


model, data, output = map(Path, sys.argv[1:4])
tokenizer = AutoTokenizer.from_pretrained(model, padding_side="right")
chats = [json.loads(line)["messages"] for line in data.read_text(encoding="utf-8").splitlines()]
validation, training = encode_chats(tokenizer, chats[:4]), chats[4:]
ap.partition(model / "model.onnx", mesh="tp=2", train="causal-lm:logits", lora=8, lora_alpha=16).save(output / "step")
with ap.Trainer(output / "step", checkpoint=output / "checkpoint", clip_norm=1.0) as trainer:
    print(f"step {trainer.steps}: validation loss {trainer.evaluate(validation):.4f}")
    while trainer.steps < int(sys.argv[4]):
        rows = np.random.default_rng(trainer.steps).choice(len(training), 4, replace=False)
        loss = trainer.step(encode_chats(tokenizer, [training[row] for row in rows]), learning_rate=5e-4)
        trainer.save(output / "checkpoint")
        print(f"step {trainer.steps}: loss {loss:.4f}, validation loss {trainer.evaluate(validation):.4f}")
    trainer.export(output / "model.onnx")
