import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("variable", ["WORKBENCH_MEMORY_MB", "WORKBENCH_RECORDING_MB"])
def test_a_memory_limit_that_is_no_number_is_refused_by_name(variable):
    program = "import workbench as wb; wb.run(wb.nn.ReLU(), [1.0])"
    environment = os.environ | {variable: "plenty"}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert f"WorkbenchError: {variable}" in ended.stderr.decode()
