import io
import sys
from contextlib import redirect_stdout

import pytest

import workbench as wb
from tests.support.systems import needs_sigkill


@pytest.mark.parametrize(
    ("line", "status", "signal"),
    [
        ("native.read_address_zero()", "crashed", "SIGSEGV"),
        ("os.abort()", "crashed", "SIGABRT"),
        pytest.param(
            "ctypes.CDLL(None).kill(os.getpid(), 9)", "crashed", "SIGKILL", marks=needs_sigkill
        ),
        ("os._exit(3)", "crashed", None),
        ("sys.exit(3)", "error", None),
        ("1 / 0", "error", None),
        ("bytearray(2**60)", "out_of_memory", None),
        ("while True: pass", "timeout", None),
    ],
)
def test_each_ending_has_its_status_signal_line_and_output(line, status, signal):
    imports = "import ctypes, os, sys; from tests.support import native"
    source = f"{imports}\nprint('so far'); os.write(2, b'native')\n{line}\nprint('never')"
    result = wb.isolate(source, timeout=5 if status == "timeout" else 60, stream=False)
    assert (result.status, result.failure.signal, result.failure.line) == (status, signal, 3)
    assert (result.stdout, result.failure.stderr) == ("so far\n", "native")


def test_a_script_runs_as_main_beside_its_own_modules(tmp_path):
    (tmp_path / "neighbour.py").write_text("word = 'héllo'", "utf-8")
    script = tmp_path / "my script.py"
    lines = ["import sys, neighbour", "print(__name__, neighbour.word, sys.argv[1:])"]
    script.write_text("\r\n".join(lines), "utf-8-sig")
    result = wb.isolate(script, sys.executable, args=["-v"], stream=False)
    assert (result.status, result.failure) == ("ok", None)
    assert result.stdout == "__main__ héllo ['-v']\n"


def test_output_is_streamed_before_the_script_ends(tmp_path):
    class Screen(io.StringIO):
        def write(self, text):
            (tmp_path / "seen").touch()
            return super().write(text)

    source = (
        f"import os\nprint('ready')\nwhile not os.path.exists({str(tmp_path / 'seen')!r}): pass"
    )
    with redirect_stdout(Screen()) as screen:
        assert wb.isolate(source, timeout=20).status == "ok"
    assert screen.getvalue() == "ready\n"


def test_output_reaches_a_screen_that_lacks_a_character_and_its_lines_end_once():
    source = r"""import os, time
os.write(1, "é ← 1%\r2%\r".encode())
time.sleep(0.1)  # so that the line's end comes in two pieces
os.write(1, b"\n")"""
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n")) as screen:
        assert wb.isolate(source).stdout == "é ← 1%\r2%\n"
    assert screen.buffer.getvalue() == b"\xe9 \\u2190 1%\r2%\r\n"


def test_a_script_that_only_speaks_of_a_crash_has_not_crashed():
    result = wb.isolate("raise SystemExit('Segmentation fault, bad_alloc')", stream=False)
    assert (result.status, result.failure.signal) == ("error", None)


def test_a_syntax_error_has_its_line():
    result = wb.isolate("x = 1\nx +", stream=False)
    assert (result.status, result.failure.line) == ("error", 2)


@pytest.mark.parametrize(
    "call", [lambda: wb.isolate("absent.py"), lambda: wb.isolate("1", "absent")]
)
def test_a_missing_script_or_interpreter_is_named(call):
    with pytest.raises(wb.WorkbenchError, match="absent"):
        call()


def test_an_asynchronous_crash_is_traced_to_its_true_line(mxnet_python):
    source = """from mxnet import nd
def last():
    y = nd.SequenceLast(nd.ones((100, 128, 1024)), nd.ones(128) * 1e7, use_sequence_length=True)
    z = y + 1
    return z.asnumpy()
last()"""
    result = wb.isolate(source, mxnet_python, stream=False)
    assert (result.status, result.failure.line) == ("crashed", 3)


def test_a_deadlock_is_told_from_an_endless_loop():
    locked = "import threading\nlock = threading.Lock()\nlock.acquire()\nlock.acquire()"
    assert "processor idle" in wb.isolate(locked, timeout=0.3).failure.message
    assert "still running" in wb.isolate("while True: pass", timeout=0.3).failure.message


def test_repeating_gives_the_rate_of_a_flaky_failure(tmp_path):
    source = (
        "import os\nwith open(file, 'a') as f: "
        "f.write('x')\nos.path.getsize(file) % 3 or os.abort()"
    )
    result = wb.isolate(source, repeat=6, variables={"file": str(tmp_path / "count")})
    assert (result.status, result.failure_rate) == ("crashed", 2 / 6)
    assert "2 of 6 times" in repr(result)
