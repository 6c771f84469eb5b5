from dataclasses import replace

import pytest

from benchmarks import estimating
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", ["ragged-lm", "resnet"])
def test_each_estimate_is_near_the_measured_peak(name):
    pytest.importorskip("peft")
    workload = WORKLOADS[name].load(replace(WORKLOADS[name].SCALES["tiny"], batch_size=8))
    rows = list(estimating.estimates(workload, "cpu", "32-true"))
    rows = [row for row in rows if not row.means.changes_numbers and (row.why_not is None or name == "resnet")]
    assert len(rows) >= 2
    for row in rows:
        assert row.need.total == pytest.approx(estimating.measure(workload, row.means, "cpu", "32-true"), rel=0.1), row
