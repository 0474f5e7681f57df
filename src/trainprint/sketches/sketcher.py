"""Sketches one process's training, step by step, and leaves the sketches in the job's folder."""

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from trainprint.core.ladder import SKETCH_FILE, coarsest, is_sketched, precision_of
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals
from trainprint.recorder.generators import generator_digests
from trainprint.recorder.names import Model, Named
from trainprint.recorder.recorder import Recorder
from trainprint.sketches import noise
from trainprint.sketches.activations import Activations, Row
from trainprint.sketches.projections import project_parameter
from trainprint.sketches.promotion import widen_in_place
from trainprint.sketches.shards import Placement, placement_of, plain_elements


class Sketcher:
    """The recorder's observer.

    `other_models` lists those that may never be called, such as an EMA copy. The worker of a parameter server does not
    own its weights: it has copies of them, and a share of their gradients.
    """

    def __init__(
        self, recorder: Recorder, other_models: Callable[[], list[Model]] = list, *, owns_weights: bool = True
    ) -> None:
        options = recorder.plan.sketches
        assert options is not None
        self._recorder, self._other_models, self._owns_weights = recorder, other_models, owns_weights
        self._is_promoted, self._noise = options["rung"] == "fp64", options["noise"]
        self._activations = Activations()
        self._rows: dict[tuple[int, str, str], Row] = {}
        self._placements: dict[tuple[str, str], Placement] = {}
        self._models: dict[Model, None] = {}
        self._loose: dict[str, torch.Tensor] = {}
        self._names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """A tensor keeps its first name, although the recorder names a model anew when it is first called."""
        self._first_shapes: dict[str, torch.Size] = {}
        self._optimizers: set[int] = set()
        self._open_calls: list[Row | None] = []
        self._is_evaluating = False
        self._device = torch.device("cpu")
        self._generator_state, self._earlier_draws = "", ""
        """As the model was called. What is drawn between its calls belongs to the data."""
        self._precisions = {"fp64"}
        self._unreadable: set[str] = set()
        self._is_flattened = False

    def model_begins(self, model: Model) -> None:
        self._models[model] = None
        with unobserved():
            if self._is_promoted:
                widen_in_place([*model.parameters(), *model.buffers()])
            self._start(self._named(model.parameters()), "weight")
            self._start(self._named(model.buffers()), "buffer")

    def module_begins(self, module: nn.Module, name: str, depth: int, arguments: tuple[Any, dict[str, Any]]) -> None:
        del self._open_calls[depth:]
        if depth == 0:
            self._is_evaluating = not module.training and not torch.is_grad_enabled()
        step = self._recorder.block.step
        if not self._is_sketched(step):
            self._open_calls.append(None)
            return
        self._see_precision(module)
        with unobserved():
            if depth == 0:
                self._activations.begin_model_call()
                self._generator_state, self._earlier_draws = self._read_generators(), self._activations.draws
            place = {"step": step, "module": name, "call": self._activations.begin_call(name)}
            place |= {"is_evaluation": self._is_evaluating, "is_outermost": depth == 0}
            self._open_calls.append(place)
            self._add_activations(arguments, place | {"kind": "input"}, module)

    def module_ends(self, module: nn.Module, depth: int, output: Any) -> None:
        if place := self._open_calls[depth]:
            with unobserved():
                self._add_activations(output, place | {"kind": "output"}, module)

    def see_gradients(self, optimizer: Optimizer, parameters: Named) -> None:
        step = self._recorder.summary.last_step + 1
        self._optimizers.add(id(optimizer))
        parameters = self._named(parameters)
        gradients = [(name, tensor.grad) for name, tensor in parameters if tensor.grad is not None]
        with unobserved():
            self._start(parameters, "weight")
            if step == self._recorder.plan.first_step:
                self._start_other_models()
            self._is_flattened |= any(
                tensor.ndim == 1 and self._first_shapes.get(name, tensor.shape) != tensor.shape
                for name, tensor in parameters
            )
            held = {id(tensor) for model in self._models for _, tensor in model.parameters()}
            self._loose |= {name: tensor for name, tensor in parameters if id(tensor) not in held}
            if self._noise:
                noise.perturb_gradients(gradients, self._noise, step)
            if self._is_sketched(step):
                # A fused optimizer takes the gradients as they are, and undoes the loss scaling itself.
                scale = getattr(optimizer, "grad_scale", None)
                self._add(step, "gradient", gradients, 1.0 if scale is None else 1 / float(scale))

    def step_ends(self, step: int) -> None:
        self._activations.draws = ""
        self._models |= dict.fromkeys(self._other_models())
        if self._is_sketched(step):
            self._add_state(step)
        self._models = {model: None for model in self._models if model.root() is not None or model.trained}

    def close(self) -> None:
        summary = self._recorder.summary
        # What the training leaves behind stands as one more step.
        self._add_state(summary.last_step + 1)
        rows = [*self._activations.rows.values(), *self._rows.values()]
        document = {
            "rows": [row for row in rows if row["step"] <= summary.last_step or row["kind"] in ("weight", "buffer")],
            "precision": coarsest(*self._precisions),
            "optimizers": len(self._optimizers),
            "is_compiled": torch_internals.anything_was_compiled(),
            "unreadable": sorted(self._unreadable),
            "is_flattened": self._is_flattened,
        }
        with unobserved():
            text = json.dumps(document, default=torch.Tensor.tolist)
        Path(self._recorder.plan.folder, SKETCH_FILE.format(rank=summary.rank)).write_text(text)

    def _is_sketched(self, step: int) -> bool:
        return is_sketched(step - self._recorder.plan.first_step + 1)

    def _named(self, named: Named) -> Named:
        return [(self._names.setdefault(tensor, name), tensor) for name, tensor in named]

    def _start(self, named: Named, kind: str) -> None:
        """Sketch the first values of the tensors that are new, and then add the noise."""
        new = [(name, tensor) for name, tensor in named if name not in self._first_shapes]
        new = [(name, tensor) for name, tensor in new if not nn.parameter.is_lazy(tensor)]
        self._first_shapes |= {name: tensor.shape for name, tensor in new}
        if self._noise and kind == "weight":
            noise.perturb_weights(new, self._noise)
        self._add(self._recorder.plan.first_step - 1, kind, new)
        for _, tensor in new if kind == "weight" else ():
            self._precisions.add(precision_of(str(tensor.dtype).removeprefix("torch.")))
            self._is_flattened |= hasattr(tensor, "_is_flat_param")
            self._device = self._device if tensor.is_cpu or tensor.is_meta else tensor.device

    def _start_other_models(self) -> None:
        """Do this before the first update, since an EMA copy may move before the step is seen to end."""
        for model in self._other_models():
            self._start(self._named(model.parameters()), "weight")
            self._start(self._named(model.buffers()), "buffer")

    def _add_state(self, step: int) -> None:
        seen: set[int] = set()
        with unobserved():
            for kind, named in self._state():
                # A model is listed twice where the recorder and `other_models` both know it.
                own = self._named([(name, tensor) for name, tensor in named if id(tensor) not in seen])
                seen.update(id(tensor) for _, tensor in own)
                self._start(own, kind)
                self._add(step, kind, own)

    def _state(self) -> Iterable[tuple[str, Named]]:
        for model in sorted(self._models, key=lambda model: not model.started):
            yield "weight", model.parameters()
            yield "buffer", model.buffers()
        yield "weight", list(self._loose.items())

    def _add(self, step: int, kind: str, named: Named, factor: float = 1.0) -> None:
        for name, tensor in named if self._owns_weights or kind == "buffer" else ():
            if not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
                continue
            if (local := plain_elements(tensor)) is None:
                self._unreadable.update([name] if kind == "gradient" else [])
                continue
            # The mesh cannot be asked any more once the script has ended its process group.
            if not hasattr(tensor, "placements") or kind == "gradient" or (kind, name) not in self._placements:
                self._placements[kind, name] = placement_of(tensor, local, self._rank())
            placement = self._placements[kind, name]
            if placement.is_copy:
                continue
            projection = project_parameter(local, placement.shape, placement.offsets)
            self._rows[step, kind, name] = {
                "step": step,
                "kind": kind,
                "name": name,
                "rank": placement.owner,
                "rows": projection.rows,
                "columns": projection.columns,
                "is_finite": projection.is_finite,
                "dtype": str(local.dtype).removeprefix("torch."),
                "values": projection.values * factor,
                "total": projection.total * factor,
                "squares": None if placement.is_partial_sum else projection.squares * factor**2,
                "draws": self._activations.draws,
            }

    def _add_activations(self, value: Any, place: Row, module: nn.Module) -> None:
        activations, state = self._activations, self._read_generators()
        if state != self._generator_state:
            activations.draws = f"{zlib.crc32(f'{self._earlier_draws} {state}'.encode()):08x}"
        activations.add(value, place, module, self._rank())

    def _read_generators(self) -> str:
        return " ".join(state for name, state in generator_digests(self._device).items() if name.startswith("torch"))

    def _see_precision(self, module: nn.Module) -> None:
        """Note the precision that the code asks for. A cast that is hidden inside a module does not count."""
        device = self._device.type
        if torch.is_autocast_enabled(device):
            self._precisions.add(precision_of(str(torch.get_autocast_dtype(device)).removeprefix("torch.")))
        if "float8" in type(module).__module__:
            self._precisions.add("fp8")
        if device == "cuda":
            uses_cudnn = isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase)
            setting = torch.backends.cudnn.conv if uses_cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
            self._precisions.add("tf32" if setting.fp32_precision == "tf32" else "fp64")

    def _rank(self) -> int:
        return self._recorder.summary.rank
