"""The pages whose examples need a framework, a compiler or pip, run whole against MinIO."""

import numpy as np
import pytest

import tensorquay as tq
from harness import pages

WALKTHROUGH = "docs/walkthrough.md"
PAGES = [page for page in pages.PAGES if any(block.needs for block in pages.blocks(page))]


@pytest.mark.parametrize("page", [page for page in PAGES if page != WALKTHROUGH])
def test_the_examples_run(page, tmp_path, minio_s3):
    pages.run(page, tmp_path, minio_s3, real=True)


def test_the_walkthrough_ends_with_the_mean_of_two_steps_from_the_hub_model(tmp_path, minio_s3):
    work = pages.run(WALKTHROUGH, tmp_path, minio_s3, real=True)
    hub, soup = (tq.load(work / name, framework="numpy") for name in ("hub", "soup"))
    run = tq.CheckpointManager(f"{minio_s3}/run")
    first, second = (run.restore(step, framework="numpy") for step in (10, 15))
    assert second["optimizer"]["state"][0]["step"] == 15
    assert soup.keys() == first["model"].keys()
    for name, tensor in soup.items():
        np.testing.assert_allclose(tensor, (first["model"][name] + second["model"][name]) / 2)
    name = "transformer.wte.weight"
    assert 0 < np.abs(soup[name] - hub[name]).max() < 0.005  # new random weights differ by 0.1
