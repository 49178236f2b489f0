import json
import os
import subprocess
import sys

from mainstay.container.logs.relay import MAX_WAITING_BYTES

WRITERS = """
import os, structlog
from mainstay.container.logs import json_logs
from mainstay.container.logs.relay import Relay

relay = Relay(json_output=True)
json_logs.configure(relay.log_pipe, "info")
for letter in "abc":
    if not os.fork():
        for _ in range(40):
            structlog.get_logger().info(letter, text=letter * 30_000)
        os._exit(0)
for _ in "abc":
    os.wait()
relay.close()
"""


def test_long_lines_from_several_processes_stay_whole():
    output = subprocess.run([sys.executable, "-c", WRITERS], capture_output=True, check=True).stdout
    records = [json.loads(line) for line in output.splitlines()]
    assert sorted(record["text"] for record in records if "text" in record) == [
        letter * 30_000 for letter in "abc" for _ in range(40)
    ]


def test_a_non_blocking_output_loses_no_line():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with subprocess.Popen([sys.executable, "-c", WRITERS], stdout=writer), os.fdopen(reader, "rb", 512) as output:
        os.close(writer)
        assert sum("text" in json.loads(line) for line in output) == 120


FLOOD = """
import os, sys, structlog
from mainstay.container.logs import json_logs
from mainstay.container.logs.relay import Relay

relay = Relay(json_output=True)
json_logs.configure(relay.log_pipe, "info")
for _ in range(400):
    structlog.get_logger().info("long", text="a" * 100_000)
os.close(int(sys.argv[1]))
while sys.stdin.readline():
    structlog.get_logger().info("short")
relay.close()
"""


def test_a_log_that_nobody_reads_keeps_only_so_many_bytes_and_counts_the_rest():
    flooded, flooding = os.pipe()
    command = [sys.executable, "-c", FLOOD, str(flooding)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[flooding]) as process:
        os.close(flooding)
        assert os.read(flooded, 1) == b""
        os.close(flooded)
        records = [json.loads(process.stdout.readline()) for _ in range(100)]
        process.stdin.write(b"\n")
        process.stdin.flush()
        while records[-1]["message"] != "short":
            records.append(json.loads(process.stdout.readline()))
    kept = sum("text" in record for record in records)
    assert kept <= MAX_WAITING_BYTES // 100_000 + 4
    assert kept + sum(record.get("lines", 0) for record in records) == 400


def test_a_caller_s_escape_sequences_do_not_reach_a_terminal():
    script = WRITERS.partition("for letter")[0].replace("json_output=True", "json_output=False")
    script += "structlog.get_logger().error('a\\x1b]0;b\\x07', prompt='\\x1b]0;c'); relay.close()"
    terminal, output = os.openpty()
    subprocess.run([sys.executable, "-c", script], stdout=output, check=True)
    shown = os.read(terminal, 10_000)
    os.close(terminal), os.close(output)
    assert (b"a\\x1b]0;b\\x07" in shown, b"\x1b]" in shown) == (True, False)


LIBRARIES = """
import logging, warnings
from mainstay.container.logs import json_logs
from mainstay.container.logs.relay import Relay

relay = Relay(json_output=True)
json_logs.configure(relay.log_pipe, "info")
logging.getLogger("urllib3").warning("Retrying")
warnings.warn("Deprecated")
relay.close()
"""


def test_a_library_s_warnings_become_log_lines():
    output = subprocess.run([sys.executable, "-c", LIBRARIES], capture_output=True, check=True).stdout
    logged, warned = map(json.loads, output.splitlines())
    assert (logged["message"], "Deprecated" in warned["message"]) == ("Retrying", True)
    assert logged["level"] == warned["level"] == "WARN"
