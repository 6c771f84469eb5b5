import json
import signal
import subprocess
import sys
from pathlib import Path


def test_a_killed_run_leaves_its_last_checkpoint_whole_and_resumes_from_it(tmp_path):
    command = [sys.executable, "-m", "tests.killed_runs", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    moments = json.loads(result.stdout.splitlines()[-1])
    assert len(moments) == 3
    for moment, (codes, is_whole, files, error) in moments.items():
        assert codes == [-signal.SIGKILL, 0], moment
        assert is_whole, moment
        assert files == ["last.ckpt"], moment
        assert error < 1e-6, moment
