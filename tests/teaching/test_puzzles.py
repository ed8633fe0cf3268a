import numpy as np
import pytest

import workbench as wb
from workbench import nn
from workbench.ui import wiring
from workbench.ui.document import Draft

ONE_OF_EACH = {wb.puzzle(seed).hint: seed for seed in range(40)}


@pytest.mark.parametrize("seed", ONE_OF_EACH.values())
def test_a_puzzle_keeps_its_secret_and_knows_a_repair(seed):
    puzzle = wb.puzzle(seed)
    run = puzzle.run()
    assert run.findings == wb.run(puzzle.network, puzzle.inputs).findings == []
    # A matrix product may add up equal rows in different orders, and so round them differently.
    ignores_input = np.allclose(run.output, run.output[0], rtol=1e-5, atol=1e-6)
    assert np.isnan(run.output).any() or ignores_input  # the symptom shows
    assert not puzzle.check()

    draft = Draft(puzzle.network)
    for name, layer in puzzle.network.layers.items():
        if not isinstance(layer, nn.Dense) or layer.units == 1:
            draft, _ = wiring.delete(draft, f"layer:{name}")
    draft.network.params.clear()
    assert wb.run(draft.network, 0 * puzzle.inputs).findings == []
    assert puzzle.check(draft.network)


def test_all_faults_come_up_and_a_seed_fixes_the_puzzle():
    assert len(ONE_OF_EACH) == 8
    assert repr(wb.puzzle(5)) == repr(wb.puzzle(5))
