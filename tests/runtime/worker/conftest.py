from pathlib import Path

import pytest

from tests.support.executors import run_programs
from tests.support.programs import add_startup_programs

CHROMIUM = Path("/usr/lib/chromium")


@pytest.fixture(params=["segments", "native", "sanitized", "nccl"])
def kind(request):
    return request.param


@pytest.fixture
def run(kind):
    """A function that runs one main program per rank on that rank's feeds."""
    return lambda mains, feeds, mesh=None: run_programs(kind, add_startup_programs(mains), feeds, mesh)


@pytest.fixture
def software_gpu(tmp_path, monkeypatch):
    """Run WebGPU on Chromium's software driver, and write ONNX Runtime's profiles to `tmp_path`."""
    pytest.importorskip("onnxruntime_ep_webgpu")
    if not (CHROMIUM / "vk_swiftshader_icd.json").is_file():
        pytest.skip("it needs Debian's chromium")
    (tmp_path / "libvulkan.so.1").symlink_to(CHROMIUM / "libvulkan.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("VK_ICD_FILENAMES", str(CHROMIUM / "vk_swiftshader_icd.json"))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    monkeypatch.setenv("AUTOPARALLEL_PROFILE", str(tmp_path / "profiles"))
