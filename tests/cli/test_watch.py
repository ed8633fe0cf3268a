import json
import subprocess
import sys

SCRIPT = """import faulthandler, sys, torch
torch.manual_seed(0); model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1, 9):
    print("step", step)
    x = torch.randn(4, 2) / (0 if (step, sys.argv[1]) == (6, "nan") else 1)
    model(x).square().mean().backward()
    optimizer.step()
    if (step, sys.argv[1]) == (5, "crash"):
        faulthandler._sigsegv()
"""


def watch(folder, ending, *flags):
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "workbench", "watch", *flags, "train.py", "--", ending]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_warning_fails_the_command_only_if_it_is_strict(tmp_path):
    lenient, strict = watch(tmp_path, "fine"), watch(tmp_path, "fine", "--strict")
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert lenient.stdout.splitlines() == [f"step {x}" for x in range(1, 9)]
    assert lenient.stderr.count("train.py:7   model(x)") == 1
    assert "watched 8 steps, and found 1 fault" in lenient.stderr


def test_what_was_found_outlives_a_crash(tmp_path):
    result = watch(tmp_path, "crash", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["status"], report["steps"]) == (1, "crashed", 5)
    assert [(x["kind"], x["line"]) for x in report["findings"]] == [("not_cleared", 7)]
    assert (report["failure"]["line"], "step 5" in result.stderr) == (10, True)


def test_a_nan_stops_the_script(tmp_path):
    result = watch(tmp_path, "nan", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["status"], report["steps"]) == (1, "stopped", 5)
    assert (report["findings"][-1]["step"], report["findings"][-1]["line"]) == (6, 6)
