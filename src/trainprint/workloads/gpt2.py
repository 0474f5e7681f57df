"""GPT-2, classifying by its last token."""

from torch import nn
from transformers import GPT2Config, GPT2Model
from transformers.pytorch_utils import Conv1D

from trainprint.workloads.options import Size
from trainprint.workloads.transformer import Transformer


class Gpt2(Transformer):
    intermediate_size: Size | None  # type: ignore[assignment]
    """None stands for four times `hidden_size`."""

    def build_backbone(self) -> nn.Module:
        config = GPT2Config(
            **self.backbone_settings(),
            n_inner=self.intermediate_size,
            resid_pdrop=self.dropout,
            embd_pdrop=self.dropout,
            attn_pdrop=self.dropout,
        )
        backbone: nn.Module = GPT2Model(config)
        # Conv1D is a linear layer with its weight transposed, which the FP8 conversion would skip.
        for name, module in list(backbone.named_modules()):
            if isinstance(module, Conv1D):
                backbone.set_submodule(name, nn.Linear(*module.weight.shape))
        return backbone
