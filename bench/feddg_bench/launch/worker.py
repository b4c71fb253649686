"""A local worker: jobs come in as lines of JSON, and outcomes go out the same way."""

import logging
import os
import queue
import sys
import threading

OUTCOME_MARK = "\x1eoutcome "


def main() -> None:
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        # The pipe closes when the parent ends, however it ends. The last round is safely committed.
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    logging.basicConfig(format="%(message)s")

    from feddg_bench.engine.execute import execute
    from feddg_bench.engine.jobs import Job

    while True:
        outcome = execute(Job.model_validate_json(requests.get()), wait=False)
        print(f"\n{OUTCOME_MARK}{outcome.model_dump_json()}", flush=True)


if __name__ == "__main__":
    main()
