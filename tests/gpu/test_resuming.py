"""Dropout on a GPU draws from that GPU's generator."""

import pytest

from tests.resume.project import Plan
from tests.resume.test_exactness import check

pytestmark = pytest.mark.gpu


def test_a_job_on_one_gpu_resumes_exactly():
    check(Plan(trainer={"accelerator": "cuda", "deterministic": "warn"}), 1, ranks=1)
