"""Real Jupyter kernels, and what is left of processes."""

import contextlib
import json
import socket
import time

import psutil
from jupyter_client.manager import start_new_kernel


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def server_details(runtime):
    """Waits for a Jupyter server. Its file is not named by the pid of a venv's launcher."""

    def texts():
        return [file.read_text("utf-8") for file in runtime.glob("jpserver-*.json")]

    wait_until(lambda: any(text.strip().endswith("}") for text in texts()), 90)
    details = json.loads(texts()[0])
    wait_until(lambda: _is_listening(details["port"]), 90)  # which comes after the file
    return details


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Kernel:
    def __init__(self, folder, **options):
        self.manager, self._client = start_new_kernel(cwd=str(folder), **options)

    def start(self, code):
        return self._client.execute(code)

    def finish(self, request):
        """All that the cell showed, as text."""
        shown = []
        while True:
            message = self._client.get_iopub_msg(timeout=90)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                return "".join(shown)
            shown += [content.get("text", ""), content.get("data", {}).get("text/plain", "")]
            shown += [f"{content['ename']}: {content['evalue']}"] if "ename" in content else []

    def run(self, code):
        return self.finish(self.start(code))

    def close(self):
        self._client.stop_channels()
        with contextlib.suppress(RuntimeError):
            self.manager.shutdown_kernel(now=True)
