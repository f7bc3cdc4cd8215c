import json
import re
import runpy
from functools import cache
from pathlib import Path

import pytest

import autoparallel as ap

torch = pytest.importorskip("torch")
pytest.importorskip("optimum.exporters.onnx")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: E402

from tests.support.optimum_models import export_with_optimum  # noqa: E402
from tests.support.training import start_thread_trainer  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples/lora_chat.py"
DATA = EXAMPLE.with_suffix(".jsonl")
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"


def build_tokenizer(chats):
    words = {word for chat in chats for message in chat for word in f"{message['role']} {message['content']}".split()}
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<pad>", *sorted(words)])}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", chat_template=TEMPLATE)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Exporting aten")
def test_tiny_llama_is_validated_and_resumed(tmp_path, monkeypatch, capsys):
    chats = [json.loads(line)["messages"] for line in DATA.read_text().splitlines()]
    tokenizer = build_tokenizer(chats)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes))
    export_with_optimum(model, tmp_path, "text-generation-with-past")
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr("autoparallel.Trainer", start_thread_trainer)
    monkeypatch.setattr(ap, "partition", cache(ap.partition))  # both runs partition the same model

    def run_example(step_count):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["", str(tmp_path), str(DATA), str(tmp_path / "tuned"), str(step_count)])
        runpy.run_path(str(EXAMPLE))
        lines = re.findall(r"step (\d+):.* validation loss (\S+)", capsys.readouterr().out)
        return {int(step): float(loss) for step, loss in lines}

    first, resumed = run_example(2), run_example(4)
    ids = tokenizer.apply_chat_template(chats[:4], return_tensors="pt")
    is_reply = (ids == tokenizer.vocab["assistant"]).cumsum(1).roll(1, 1).index_fill(1, torch.tensor(0), 0) > 0
    assert first[0] == pytest.approx(model(ids, labels=ids.where(is_reply, -100)).loss.item(), abs=1e-4)
    assert (list(first), list(resumed)) == ([0, 1, 2], [2, 3, 4])
    assert first[0] > first[2] == resumed[2] > resumed[4]
    assert (tmp_path / "tuned/model.onnx").exists()
    assert len(EXAMPLE.read_text().splitlines()) < 40
