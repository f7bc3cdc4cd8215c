#!/usr/bin/env python3
"""Downloads or exports full-size models into DIR/NAME/, and skips those that exist.

The exporters need their own dependency versions, so each gets a virtual environment under DIR/environments/.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
DEFAULT_DIR = SCRIPTS.parent / ".models"
FLOAT16_OPTIONS = ("--dtype", "fp16", "--library", "transformers", "--no-post-process")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

ENVIRONMENTS = {
    "hub": "huggingface_hub",
    "optimum": "optimum-onnx==0.1.0 onnxruntime onnxscript accelerate",
    "genai": "torch transformers onnxruntime-genai onnx onnx-ir onnxscript",
}

DOWNLOAD = """
import shutil, sys, huggingface_hub
repository, file = sys.argv[1:]
shutil.copyfile(huggingface_hub.hf_hub_download(repository, file), "model/model.onnx")
"""

EXPORT_CLASSIFIER = """
import sys, torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained(sys.argv[1]).eval()
torch.onnx.export(
    model, (torch.randn(2, 3, 224, 224),), "model/model.onnx", input_names=["pixel_values"], output_names=["logits"],
    dynamo=True, dynamic_shapes=({0: "batch"},),
)
"""


@dataclass(frozen=True)
class Recipe:
    environment: str
    arguments: tuple[str, ...]  # for the environment's Python; they write the directory `model`
    file: str = "model.onnx"


def create_download_recipe(repository: str, file: str) -> Recipe:
    return Recipe("hub", ("-c", DOWNLOAD, repository, file))


def create_optimum_recipe(repository: str, task: str, file: str = "model.onnx", *options: str) -> Recipe:
    script = str(SCRIPTS / "optimum_export.py")
    return Recipe("optimum", (script, "-m", repository, "--task", task, *options, "model"), file)


def create_classifier_recipe(repository: str) -> Recipe:
    return Recipe("optimum", ("-c", EXPORT_CLASSIFIER, repository))


def create_genai_recipe(repository: str, precision: str) -> Recipe:
    options = ("-m", repository, "-p", precision, "-e", "cpu", "-o", "model", "--extra_options", "hf_token=false")
    return Recipe("genai", ("-m", "onnxruntime_genai.models.builder", *options))


RECIPES = {
    "minilm": create_download_recipe("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": create_download_recipe("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "minilm-fp16": create_optimum_recipe(
        "sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", "model.onnx", *FLOAT16_OPTIONS
    ),
    "distilbert-fp16": create_optimum_recipe(
        "distilbert/distilbert-base-uncased", "feature-extraction", "model.onnx", *FLOAT16_OPTIONS
    ),
    "gpt2": create_optimum_recipe("openai-community/gpt2", "text-generation-with-past"),
    "distilgpt2": create_optimum_recipe("distilbert/distilgpt2", "text-generation-with-past"),
    "smollm2": create_optimum_recipe(SMOLLM2, "text-generation-with-past"),
    "t5": create_optimum_recipe("google-t5/t5-small", "text2text-generation-with-past", "decoder_model_merged.onnx"),
    "whisper": create_optimum_recipe(
        "openai/whisper-tiny", "automatic-speech-recognition-with-past", "decoder_model_merged.onnx"
    ),
    "resnet50": create_classifier_recipe("microsoft/resnet-50"),
    "vit": create_classifier_recipe("google/vit-base-patch16-224"),
    "smollm2-genai": create_genai_recipe(SMOLLM2, "fp32"),
    "smollm2-int4": create_genai_recipe(SMOLLM2, "int4"),
    "piper": create_download_recipe("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": create_download_recipe("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def create_environment(name: str, directory: Path) -> Path:
    """Install the environment `name` under `directory`, and return its interpreter."""
    root = directory / "environments" / name
    python = root / "bin" / "python"
    if not (root / "bin" / "pip").exists():
        search = subprocess.run([SCRIPTS / "find_python"], stdout=subprocess.PIPE, text=True)
        if search.returncode:
            sys.exit(search.returncode)  # it has printed what to install
        subprocess.run([search.stdout.strip(), "-m", "venv", root], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *ENVIRONMENTS[name].split()]
    subprocess.run(install, check=True, stdout=sys.stderr)
    return python


def fetch_model(name: str, directory: Path = DEFAULT_DIR) -> Path:
    """Return the path of the model `name`. Its directory appears atomically, so an interrupted export is redone."""
    recipe, directory = RECIPES[name], directory.resolve()
    model_directory = directory / name
    if not model_directory.exists():
        print(f"Fetching {name} into {model_directory}", file=sys.stderr)
        variables = os.environ | {"HF_HUB_ETAG_TIMEOUT": "300"}  # huggingface_hub 2 overflows on a very large value
        try:
            python = create_environment(recipe.environment, directory)
            with tempfile.TemporaryDirectory(dir=directory) as work_directory:
                Path(work_directory, "model").mkdir()
                subprocess.run(
                    [python, *recipe.arguments], check=True, cwd=work_directory, env=variables, stdout=sys.stderr
                )
                Path(work_directory, "model").rename(model_directory)
        except subprocess.CalledProcessError:
            sys.exit(f"Could not fetch {name}: the cause is above.")
    return model_directory / recipe.file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR, help="default: .models in the repository")
    arguments = parser.parse_args()
    for name in arguments.names:
        print(fetch_model(name, arguments.dir))


if __name__ == "__main__":
    main()
