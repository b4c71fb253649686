"""The plain baseline's training under Flower's simulation engine, with a single-threaded client a core."""

import os
import sys
from pathlib import Path

import plain
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation


def run(data: Path, target: str, rounds: int) -> None:
    sources = [domain for domain in sorted(data.iterdir()) if domain.name != target]
    client, server, finished = ClientApp(), ServerApp(), []

    def received(message: Message, context: Context) -> tuple[torch.nn.Module, Path]:
        torch.set_num_threads(1)
        model = plain.new_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        return model, sources[int(context.node_config["partition-id"])]

    @client.train()
    def train(message: Message, context: Context) -> Message:
        model, domain = received(message, context)
        size = plain.train_epoch(model, plain.new_optimizer(model), domain, workers=0)
        metrics = MetricRecord({"num-examples": size, "accuracy": plain.accuracy(model, domain, workers=0)})
        return Message(
            RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
        )

    @client.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        metrics = MetricRecord(
            {"num-examples": 1, "accuracy": plain.accuracy(*received(message, context), workers=0)}
        )
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        model, everyone = plain.new_model(), len(sources)
        strategy = FedAvg(min_train_nodes=everyone, min_evaluate_nodes=everyone, min_available_nodes=everyone)
        result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=rounds)
        model.load_state_dict(result.arrays.to_torch_state_dict())
        plain.accuracy(model, data / target, ("train", "val"), workers=0)
        finished.append(
            len(result.train_metrics_clientapp) == len(result.evaluate_metrics_clientapp) == rounds
        )

    ray = {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False}
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray}
    run_simulation(server, client, len(sources), backend_config=backend)
    # Flower logs a client's failure and goes on, which would look like speed.
    if finished != [True]:
        sys.exit("Flower did not finish every round.")


if __name__ == "__main__":
    for name in sys.argv[3:]:
        run(Path(sys.argv[1]), name, int(sys.argv[2]))
