"""Exports models with Optimum, which is imported lazily because that takes seconds."""

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]


def export_with_optimum(model, output_directory, task):
    from optimum.exporters.onnx import onnx_export_from_model
    from optimum.exporters.onnx.model_configs import OnnxConfig

    from scripts.optimum_export import unbind_config_factories

    unbind_config_factories(OnnxConfig)
    onnx_export_from_model(model.eval(), output_directory, task=task, do_validation=False)


def export_with_tokenizer(transformers, model, task, directory):
    directory.mkdir()
    (directory / "vocab.txt").write_text("\n".join(WORDS))
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.BertTokenizerFast(directory / "vocab.txt", model_input_names=names)
    tokenizer.padding_side = "left" if task.startswith("text-generation") else "right"
    tokenizer.save_pretrained(directory)
    export_with_optimum(model, directory, task)
    return tokenizer
