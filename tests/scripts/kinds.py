"""Kinds of real training code, none of which knows trainprint. As a script, it trains each and prints its hash.

Each is a generator: it gives its models and optimizers, then its loss after each step.
"""

import copy
import hashlib
import sys
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.utils import checkpoint
from torch.utils.data import DataLoader, TensorDataset

STEPS = 3
KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))


def simple(model, loss_of=None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    yield model, optimizer
    for _ in range(STEPS):
        batch = torch.randn(4, 6)
        loss = loss_of(batch) if loss_of else model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


@kind
def plain():
    return simple(mlp())


class EveryDtype(nn.Module):
    def __init__(self):
        super().__init__()
        dtypes = (torch.float64, torch.bfloat16, torch.float16, torch.complex64)
        self.layers = nn.ModuleList(nn.Linear(6, 3, dtype=dtype) for dtype in dtypes)
        for dtype in (torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn):
            self.register_buffer(str(dtype).removeprefix("torch.") + "_buffer", torch.ones(3).to(dtype))

    def forward(self, batch):
        return sum(layer(batch.to(layer.weight.dtype)).abs().float() for layer in self.layers)


@kind
def every_dtype():
    model = EveryDtype()
    return simple(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))


def scaled(**options):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-34)
    yield model, optimizer
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(4, 6)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss


KINDS["autocast_with_a_skipped_step"] = scaled
KINDS["fused_with_a_skipped_step"] = partial(scaled, fused=True)


@kind
def sparse_gradients():
    model = nn.Embedding(50, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    return simple(model, lambda _: model(torch.randint(5, (9,))).square().mean(), optimizer)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.tied, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.twice.weight
        self.frozen.requires_grad_(False)
        self.relu, self.norm = nn.ReLU(inplace=True), nn.BatchNorm1d(6)

    def forward(self, batch):
        return self.norm(self.frozen(self.tied(self.twice(self.relu(self.twice(batch))))))


@kind
def tied_frozen_unused_and_in_place():
    return simple(Odd())


@dataclass
class Result:
    logits: torch.Tensor
    extra: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(6, 4), nn.MultiheadAttention(4, 2)

    def forward(self, *, features):
        sequence, (last, _) = self.lstm(features["values"])
        return Result(self.attention(sequence, sequence, sequence)[0], {"last": [last]})


@kind
def nested_outputs():
    model = Nested()
    return simple(model, lambda batch: model(features={"values": batch}).logits.square().mean())


@kind
def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    return simple(model, lambda batch: model(input_ids=(ids := (batch > 0).long()), labels=ids).loss)


@kind
def accumulation_and_clipping():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    yield model, optimizer
    for _ in range(STEPS):
        for _ in range(2):
            loss = nn.CrossEntropyLoss()(model(torch.randn(4, 6)), torch.randint(2, (4,)))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


class Checkpointed(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.first, self.middle, self.options = nn.Linear(6, 6), mlp(), options

    def forward(self, batch):
        hidden = self.first(batch)
        return checkpoint.checkpoint(self.middle, hidden, **self.options) if self.options else self.middle(hidden)


SELECTIVE = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTING = {
    "no_checkpointing": {},
    "checkpointing": {"use_reentrant": False},
    "reentrant_checkpointing": {"use_reentrant": True},
    "selective_checkpointing": {"use_reentrant": False, "context_fn": SELECTIVE},
}
for name, options in CHECKPOINTING.items():
    KINDS[name] = lambda options=options: simple(Checkpointed(options))


@kind
def evaluation_between_steps():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1)
    steps = simple(model, lambda _: model(torch.randn(2, 3, 8)).square().mean())
    yield next(steps)
    for loss in steps:
        yield loss
        padding = torch.tensor([[False, False, True], [False, False, False]])
        with torch.no_grad():
            for evaluated in (model.eval(), copy.deepcopy(model)):
                result = evaluated(torch.randn(2, 3, 8), src_key_padding_mask=padding)
                # Into the weights, so that a changed evaluation shows in the result.
                model.layers[0].linear2.bias += result.sum((0, 1))
        model.train()


@kind
def two_models_and_optimizers():
    maker, critic = mlp(), nn.Linear(2, 1)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, maker)]
    yield [maker, critic], optimizers
    for _ in range(STEPS):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            loss = sign * critic(maker(torch.randn(4, 6))).mean()
            loss.backward()
            optimizer.step()
        yield loss


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@kind
def closure_and_subclass():
    model = mlp()
    torch.optim.SGD(model.parameters())
    optimizer = Subclassed(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(4, 6)).square().mean()
        loss.backward()
        return loss

    yield model, optimizer
    for _ in range(STEPS):
        yield optimizer.step(closure)


@kind
def lazy_and_vmap():
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 2))
    return simple(model, lambda batch: model(batch).mean() + torch.vmap(model)(batch).square().mean())


@kind
def scripted():
    return simple(torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))))


@kind
def with_a_traced_part():
    return simple(nn.Sequential(nn.Linear(6, 4), torch.jit.trace(nn.Sequential(nn.Linear(4, 2)), torch.ones(4, 4))))


@kind
def forward_called_directly():
    model = mlp()
    return simple(model, lambda batch: model.forward(batch).square().mean())


class Augmented(TensorDataset):
    def __init__(self):
        super().__init__(torch.randn(4 * STEPS, 6))
        self.transform = nn.LayerNorm(6).requires_grad_(False)

    def __getitem__(self, index):
        return self.transform(self.tensors[0][index] + torch.randn(6))


@kind
def data_loader_workers():
    model = mlp()

    def batches():
        yield from DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=2)

    source = batches()
    return simple(model, lambda _: model(next(source)).square().mean())


GRAPHS = []


def noting_graphs(graph, inputs):
    calls = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
    GRAPHS.append([getattr(target, "__name__", target) for target in calls])
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(6, 6), mlp()

    def forward(self, batch):
        hidden = self.first(batch).sin()
        torch._dynamo.graph_break()
        return self.rest(hidden)


@kind
def compiled_whole():
    return simple(torch.compile(mlp(), backend=noting_graphs, fullgraph=True))


@kind
def compiled_with_a_break():
    return simple(torch.compile(Branching(), backend=noting_graphs))


@kind
def compiled_in_part():
    model = nn.Sequential(nn.Linear(6, 6), Odd(), nn.Linear(6, 2))
    model[1].compile(backend=noting_graphs)
    return simple(model)


@kind
def compiled_step():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(backend=noting_graphs)
    def step(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    yield model, optimizer
    for _ in range(STEPS):
        yield step(torch.randn(4, 6))


def begin(name):
    """The models, the optimizers, and the steps to come."""
    torch.manual_seed(0)
    GRAPHS.clear()
    torch._dynamo.utils.counters.clear()
    if name.startswith("compiled"):
        torch.compiler.reset()
    steps = KINDS[name]()
    return *next(steps), steps


def result(models, losses):
    tensors = [t for model in (models if isinstance(models, list) else [models]) for t in model.state_dict().values()]
    raw = b"".join(bytes(t.detach().reshape(-1).view(torch.uint8).tolist()) for t in [*tensors, *losses])
    return hashlib.sha256(raw + repr(GRAPHS).encode()).hexdigest()


def train(name):
    models, _, steps = begin(name)
    return result(models, list(steps))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or KINDS:
        print("result", name, train(name))
