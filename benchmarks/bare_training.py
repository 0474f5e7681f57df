"""The default workload's training as a plain script, with no recording, storing or checking."""

import sys

import torch
import yaml

from trainprint.datasets.prepare import DataRequest, prepare
from trainprint.workloads.encoder import Encoder
from trainprint.workloads.portable import permutation


def main(workload_file: str) -> None:
    with open(workload_file) as file:
        options = yaml.safe_load(file)
    presets = options["presets"]
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    workload = Encoder(**{name: options[name] for name in Encoder.model_fields})
    dataset = workload.build_dataset(prepare(DataRequest("sentences")), presets["seed"])
    model = workload.build_model(dataset)
    workload.initialize(model, presets["seed"])
    optimizer = workload.build_optimizer(model)
    torch.manual_seed(presets["seed"])
    for epoch in range(presets["epochs"]):
        for positions in permutation(len(dataset.train), presets["seed"], epoch).split(presets["batch_size"]):
            if len(positions) == presets["batch_size"]:
                batch = dataset.train.take(positions)
                workload.loss(model.train()(**batch.inputs), batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            batch = dataset.evaluation.take(torch.arange(len(dataset.evaluation)))
            loss = workload.loss(model.eval()(**batch.inputs), batch)
    print(loss.item())


if __name__ == "__main__":
    main(sys.argv[1])
