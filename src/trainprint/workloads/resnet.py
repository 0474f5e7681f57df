"""ResNet, with the layers of torchvision's: the stride sits in a bottleneck's 3 x 3 convolution."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification
from transformers.initialization import no_init_weights

from trainprint.workloads.base import Dataset
from trainprint.workloads.options import Depth, Size
from trainprint.workloads.portable import Stream
from trainprint.workloads.synthetic import SyntheticWorkload


class ResNet(SyntheticWorkload):
    block: Literal["basic", "bottleneck"]
    depths: tuple[Depth, Depth, Depth, Depth]
    """The blocks in each stage."""
    width: Size
    """The stem's channels. Each stage doubles them, and a bottleneck widens them four times."""
    image_size: int = Field(gt=32, le=2**13)
    """At 32 the last stage has one pixel, from which batch normalisation cannot learn in a batch of one."""

    def draw_inputs(self, stream: Stream) -> dict[str, torch.Tensor]:
        return {"pixel_values": stream.normal(3, self.image_size, self.image_size)}

    def build_model(self, dataset: Dataset) -> nn.Module:
        first_stage = self.width * (4 if self.block == "bottleneck" else 1)
        config = ResNetConfig(
            embedding_size=self.width,
            hidden_sizes=[first_stage * 2**stage for stage in range(4)],
            depths=list(self.depths),
            layer_type=self.block,
            num_labels=self.num_classes,
        )
        with no_init_weights():
            model: nn.Module = ResNetForImageClassification(config)
        return model

    def logits(self, output: Any) -> torch.Tensor:
        return super().logits(output.logits)
