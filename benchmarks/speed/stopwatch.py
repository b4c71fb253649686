"""FedAvg, which also prints how long each client's training took: loading, augmentation and steps."""

import time
from dataclasses import dataclass

from feddg_bench import Client, Method, Network, Tensors


@dataclass(frozen=True)
class Stopwatch(Method):
    def client_train(self, model: Network, client: Client) -> Tensors:
        started = time.perf_counter()
        extras = super().client_train(model, client)
        print(f"trained for {time.perf_counter() - started}", flush=True)
        return extras
