"""Kills the engine under 32 streams, then freezes the next one, and shows an answer going on: `make demo`."""

import signal
import textwrap

from bench.pauses import Streams
from bench.server import MODEL, Server
from bench.workloads import varied

QUESTION = "Explain how a lighthouse works."
OTHERS = varied(clients=31, requests=31, prompt_tokens=128, output_tokens=1)
SIGNAL_AT_CHUNK = {20: signal.SIGKILL, 50: signal.SIGSTOP}


def main() -> None:
    print(f"Starting {MODEL} ...", flush=True)
    with Server("--model-id", MODEL) as server, Streams(server, OTHERS) as others:
        print(f"Starting {OTHERS.clients} other streams ...", flush=True)
        others.advance(2)
        print(f"\n> {QUESTION}\n")
        body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 80, "temperature": 0, "stream": True}
        victims = []
        for number, chunk in enumerate(server.stream("/invocations", body)):
            if "error" in chunk:
                raise SystemExit(f"\nThe stream failed: {chunk['error']}")
            print(chunk["choices"][0]["delta"]["content"], end="", flush=True)
            if signum := SIGNAL_AT_CHUNK.get(number):
                victims.append(server.signal_engine(signum))
                print(f" [{signum.name} to engine {victims[-1]}]", end="", flush=True)
        others.advance(1)  # which fails if any of them has ended
        print("\n")
        for incident in (server.line("Incident", engine_pid=pid) for pid in victims):
            summary = (
                f"Incident: {incident['cause']}. The longest pause of any stream was {incident['longest_pause_ms']} ms."
                f" Context tokens kept: {incident['kept_tokens']}. Recomputed: {incident['recomputed_tokens']}."
            )
            print(textwrap.fill(summary, 120))
        timings = chunk["timings"]
        print(f"The caller got all {timings['generated_tokens']} tokens, with resumes={timings['resumes']}.")


if __name__ == "__main__":
    main()
