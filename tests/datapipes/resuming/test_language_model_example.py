import re
import subprocess
import sys

import torch  # noqa: F401 (the example needs it)


def test_a_job_that_is_killed_on_two_ranks_finishes_on_three(request, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    example = request.config.rootpath / "examples/language_model_data.py"
    done = subprocess.run([sys.executable, example, "--files=16"], capture_output=True, text=True)
    assert re.search(r"Each of the [\d,]{7} tokens came once", done.stdout), done.stderr
    assert "killed after step 25, and three went on with 21" in done.stdout
    assert "Packer" in done.stderr and "of their size" in " ".join(done.stderr.split())
