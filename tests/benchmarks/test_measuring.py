import pytest
import torch

from benchmarks.comparison import Measurement
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.measuring.speed import RoundTimer
from benchmarks.reporting import summarize
from benchmarks.settings import Settings

ON_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_CUDA)])
def test_the_peak_counts_what_is_held_at_one_time(device):
    def run():
        kept = torch.empty(1024, dtype=torch.uint8, device=device)
        for size in (4096, 8192, 2048):
            torch.empty(size, dtype=torch.uint8, device=device)
        return kept

    assert peak_tensor_bytes(run, device) == 1024 + 8192


def test_waiting_for_a_turn_is_not_timed(monkeypatch):
    now, reported = [0.0], []
    monkeypatch.setattr("benchmarks.measuring.speed.time.perf_counter", lambda: now[0])

    def report_and_wait(seconds):
        reported.append(seconds)
        now[0] += 1000

    timer = RoundTimer(Settings("cpu", "32-true", rounds=2, steps=2), report_and_wait)
    for seconds in (9, 1, 2, 3, 4):
        now[0] += seconds
        timer.step_done()
    assert reported == [9, 3, 7]


def test_ratios_are_taken_within_a_round():
    rounds = {"slow": [10, 40, 30], "fast": [5, 10, 2]}
    measurements = [Measurement(name, 0, seconds, 0, 0, 1, None) for name, seconds in rounds.items()]
    fast = summarize(measurements, round_tokens=[100, 100, 100])[1]
    assert fast["tokens_per_second"] == {"median": 20, "min": 10, "max": 50}
    assert fast["speedup"] == {"median": 4, "min": 2, "max": 15}
