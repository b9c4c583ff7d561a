import re
import subprocess
import sys

import torch  # noqa: F401 (the example needs it)


def test_a_killed_job_goes_on_with_the_same_batches(request, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    example = request.config.rootpath / "examples/language_model_data.py"
    done = subprocess.run([sys.executable, example, "--steps=75"], capture_output=True, text=True)
    assert "All 75 batches are those of an unbroken run" in done.stdout, done.stderr
    assert int(re.search(r"resumed with step (\d+)", done.stdout)[1]) > 20
    assert "Packer" in done.stderr
