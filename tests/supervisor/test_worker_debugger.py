"""VS Code's debugger stops in a worker. The test is its client, over the Debug Adapter Protocol."""

import concurrent.futures
import itertools
import json
import socket

import pytest

from tests.leaks import wait_until

SCRIPT = """
import select
from slabwatch.workers import WorkerGroup

def work(context):
    say(os.getpid())  # stop here

group = WorkerGroup(work, 1, start_method="fork", title="test")
select.select([group], [], [])
"""


class Client:
    """Each process has a session of its own."""

    def __init__(self, port, path, pool):
        self.stops, self.sessions = [], []
        self._port, self._path, self._pool = port, path, pool
        with open(path) as file:
            self._line = next(number for number, text in enumerate(file, 1) if "stop here" in text)

    def attach(self, **arguments):
        self.sessions.append(self._pool.submit(self._session, arguments))

    def _connect(self):
        try:
            return socket.create_connection(("127.0.0.1", self._port), timeout=60)
        except ConnectionRefusedError:
            return None

    def _session(self, attachment):
        numbers = itertools.count(1)

        def request(command, **arguments):
            message = {"seq": next(numbers), "type": "request", "command": command, "arguments": arguments}
            body = json.dumps(message).encode()
            link.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

        with wait_until(self._connect, 60) as link, link.makefile("rb") as messages:
            request("initialize", adapterID="test")
            request("attach", **attachment)
            while header := messages.readline():
                message = json.loads(messages.read(int(header.partition(b":")[2]) + 2))
                match message.get("event"):
                    case "initialized":
                        request(
                            "setBreakpoints", source={"path": self._path}, breakpoints=[{"line": self._line}]
                        )
                        request("configurationDone")
                    case "debugpyAttach":
                        self.attach(**message["body"])
                    case "stopped":
                        self.stops.append(attachment.get("subProcessId"))
                        request("continue", threadId=message["body"]["threadId"])
                    case "terminated":
                        return


def test_a_breakpoint_in_a_forked_worker(programs):
    pytest.importorskip("debugpy")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    python, path = programs.python(SCRIPT)
    debug = ("-Xfrozen_modules=off", "-m", "debugpy", "--listen", f"127.0.0.1:{port}", "--wait-for-client")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        (client := Client(port, path, pool)).attach(subProcess=True)
        done = programs.start(python, *debug, path).finish(timeout=60)
    assert client.stops == [int(done.out)], [each.exception() for each in client.sessions]
