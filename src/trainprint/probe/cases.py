"""Every case that one device runs by itself."""

import torch

from trainprint.probe.attention import attention_cases
from trainprint.probe.convolutions import convolution_cases
from trainprint.probe.memory import memory_cases
from trainprint.probe.problem import Case
from trainprint.probe.products import product_cases
from trainprint.probe.reductions import reduction_cases


def cases_for(device: torch.device) -> list[Case]:
    kinds = (product_cases, convolution_cases, attention_cases, reduction_cases, memory_cases)
    return [case for of_kind in kinds for case in of_kind(device)]
