import numpy as np

import workbench as wb
from tests.support import models


def test_resnet18_matches_onnx_runtime_on_a_photograph(resnet_file):
    image = models.photograph()
    run = wb.run(wb.load(resnet_file), image)
    expected = models.onnx_runtime(resnet_file, {"image": image})["scores"]
    np.testing.assert_allclose(run.output, expected, rtol=0, atol=1e-4)
    assert run.findings == []
    assert run["/conv1/Conv"].shape == (1, 64, 112, 112)
