"""Small trainings, each with one mistake or with none: python mistakes.py NAME. None knows trainprint."""

import copy
import sys
from collections import OrderedDict
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

SOUND, MISTAKES = {}, {}


def sound(function):
    SOUND[function.__name__] = function
    return function


def mistake(code, step, *tensors):
    """Register a training with the finding that it must give. Without `tensors`, any will do."""

    def register(function):
        MISTAKES[function.__name__] = (function, code, step, list(tensors))
        return function

    return register


def network(**middle):
    return nn.Sequential(OrderedDict(body=nn.Linear(6, 8), **middle, head=nn.Linear(8, 2)))


def regularised():
    return network(norm=nn.BatchNorm1d(8), drop=nn.Dropout(0.2))


def fresh(steps=8):
    return (torch.randn(4, 6) for _ in range(steps))


def train(model, batches=None, optimizer=None, after=None, forward=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, batch in enumerate(fresh() if batches is None else batches, 1):
        optimizer.zero_grad()
        (forward or model)(batch[0] if isinstance(batch, list) else batch).square().mean().backward()
        optimizer.step()
        if after:
            after(step)


def epochs(loader, count=2):
    return (batch for _ in range(count) for batch in loader)


def table(rows=16):
    return TensorDataset(torch.randn(rows, 6))


def evaluate(model):
    with torch.no_grad():
        model.eval()(torch.ones(4, 6))


@sound
def frozen_layer():
    model = network()
    model.body.requires_grad_(False)
    train(model)


@sound
def frozen_by_a_rate_of_zero():
    model = network()
    groups = [{"params": model.body.parameters(), "lr": 0.0}, {"params": model.head.parameters()}]
    train(model, optimizer=torch.optim.SGD(groups, lr=0.1))


@sound
def frozen_batch_norm():
    model = regularised()
    model.norm.eval()
    train(model)


@sound
def batch_norm_frozen_later():
    model = regularised()
    train(model, after=lambda step: step == 3 and model.norm.eval())


@sound
def backbone_frozen_later():
    model = nn.Sequential(regularised(), nn.Linear(2, 2))
    train(model, after=lambda step: step == 3 and model[0].requires_grad_(False).eval())


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(8, 8), nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.base.requires_grad_(False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def warm_up(model, length):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / length))
    train(model, optimizer=optimizer, after=lambda _: schedule.step())


@sound
def lora():
    warm_up(network(adapter=Adapted()), 2)


@sound
def long_warm_up_from_zero():
    warm_up(network(norm=nn.LayerNorm(8)), 10**9)


@sound
def accumulation_with_zeroing_through_data():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for count, batch in enumerate(fresh(12), 1):
        model(batch).square().mean().backward()
        if count % 3 == 0:
            optimizer.step()
            for parameter in model.parameters():
                parameter.grad.data.zero_()


class Experts(nn.Module):
    """No token chooses the last expert."""

    def __init__(self, how):
        super().__init__()
        self.how, self.choices = how, nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, hidden):
        chosen, output = torch.arange(len(hidden)) % 2, torch.zeros_like(hidden)
        for number, expert in enumerate(self.choices):
            rows = chosen == number
            if self.how == "masked":
                output = output + expert(hidden) * rows[:, None]
            elif self.how == "empty" or rows.any():
                output[rows] = expert(hidden[rows])
        return output


@sound
def experts_that_no_token_chose():
    train(network(**{how: Experts(how) for how in ("skipped", "empty", "masked")}))


@sound
def gan():
    maker, critic, real = regularised(), nn.Sequential(nn.Dropout(0.1), nn.Linear(2, 1)), torch.randn(4, 2)
    for_maker, for_critic = (torch.optim.Adam(model.parameters()) for model in (maker, critic))
    for count, noise in enumerate(fresh(9), 1):
        for_critic.zero_grad()
        (critic.train()(maker(noise)).mean() - critic(real).mean()).backward()
        for_critic.step()
        if count % 3 == 0:
            for_maker.zero_grad()
            (-critic.eval()(maker(noise)).mean()).backward()
            for_maker.step()


class Masked(nn.Linear):
    def forward(self, batch, mask):
        return super().forward(batch).add(mask).softmax(-1)


@sound
def constant_mask():
    model, mask = Masked(6, 3), torch.tensor([0, 0, -torch.inf])
    train(model, forward=partial(model, mask=mask))


@sound
def full_batch():
    data = np.random.default_rng(0).random((20, 6))
    train(network(), (torch.tensor(data, dtype=torch.float32) for _ in range(8)))


@sound
def full_batch_from_a_loader():
    loader = DataLoader(table(), batch_size=16)
    train(network(), (next(iter(loader)) for _ in range(8)))


@sound
def shuffled_epochs_with_validation():
    model, held_out = regularised(), DataLoader(table(), batch_size=4)

    def validate(step):
        if step % 4 == 0:
            with torch.no_grad():
                [model.eval()(batch) for (batch,) in held_out]
            model.train()

    train(model, epochs(DataLoader(table(), batch_size=4, shuffle=True), 3), after=validate)


@sound
def full_batch_with_a_seed_for_each_step():
    train(regularised(), [torch.randn(4, 6)] * 8, after=torch.manual_seed)


@sound
def few_samples_drawn_with_replacement():
    sampler = torch.utils.data.RandomSampler(data := table(3), replacement=True, num_samples=80)
    train(network(), DataLoader(data, batch_size=2, sampler=sampler))


@sound
def saliency_maps_in_validation():
    model, held_out = network(), DataLoader(table(), batch_size=4)
    train(model, after=lambda _: [model(batch.requires_grad_()).sum().backward() for (batch,) in held_out])


@sound
def unusual_batches_and_optimizer_settings():
    class OfUnknownLength(TensorDataset):
        def __len__(self):
            raise NotImplementedError

    model = network()
    settings = {"phase": torch.tensor(1j), "limit": 10**400, "table": np.ones(3), "rule": abs}
    optimizer = torch.optim.SGD([{"params": model.parameters(), **settings}], lr=0.1)
    data = OfUnknownLength(torch.randn(8, 6))
    loader = DataLoader(data, 4, sampler=range(8), collate_fn=lambda rows: [rows[0][0][None], 10**5000, None])
    train(model, (next(iter(loader))[0] + batch for batch in fresh()), optimizer)


@sound
def several_steps_on_each_batch():
    train(network(), (batch for batch in DataLoader(table(), batch_size=4) for _ in range(3)))


@sound
def adversarial_examples_made_in_eval_mode():
    model = regularised()

    def attacked():
        for batch in fresh():
            model.eval()(batch.requires_grad_()).sum().backward()
            model.train()
            yield (batch + 0.1 * batch.grad.sign()).detach()

    train(model, attacked())


@sound
def master_weights():
    model = network().bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=0.01)
    for batch in fresh():
        model.zero_grad()
        model(batch.bfloat16()).square().mean().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


def tied():
    model = network(first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    model.second.weight = model.first.weight
    return model


@sound
def tied_copied_and_cast():
    train(copy.deepcopy(tied()).double(), (batch.double() for batch in fresh()))


@sound
def loss_scaling_that_skips_steps():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**60)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in fresh():
        with torch.autocast("cpu", torch.float16):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@sound
def schedule_that_ends_at_zero():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 58, power=3)
    train(model, fresh(60), optimizer, after=lambda _: schedule.step())


@sound
def rate_reduced_on_a_plateau():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    train(model, fresh(60), optimizer, after=lambda _: schedule.step(1.0))


@sound
def lists_of_layers_that_are_registered_or_optimized():
    model = network()
    model.aliases, model.extra = [model.body], [nn.Linear(2, 2)]
    optimizer = torch.optim.SGD([*model.parameters(), *model.extra[0].parameters()], lr=0.1)
    train(model, optimizer=optimizer, forward=lambda batch: model.extra[0](model(batch)))


class Noise(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.generator.random(6, np.float32)


@mistake("repeated_batch", 2, "0")
def generator_copied_into_workers():
    train(network(), epochs(DataLoader(Noise(), batch_size=4, num_workers=2)))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(72.0).view(12, 6))


@mistake("repeated_batch", 2, "0")
def stream_read_whole_by_each_worker():
    train(network(), DataLoader(Stream(), batch_size=4, num_workers=2))


@mistake("repeated_batch", 2, "0")
def seeded_at_each_step():
    train(network(), (torch.randn(4, 6, generator=torch.manual_seed(1)) for _ in range(4)))


@mistake("repeated_batch", 2, "0")
def loader_started_at_each_step():
    loader = DataLoader(table(), batch_size=4)
    train(network(), (next(iter(loader)) for _ in range(4)))


@mistake("repeated_batch", 2, "0")
def index_that_stands_still():
    data = torch.randn(16, 6)
    train(network(), (data[0:4] for _ in range(4)))


@mistake("repeated_epoch", 5, "0")
def set_epoch_forgotten():
    data = table()
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0)
    train(network(), epochs(DataLoader(data, batch_size=4, sampler=sampler)))


@mistake("repeated_epoch", 4, "0")
def never_shuffled_without_a_loader():
    train(network(), epochs(torch.randn(3, 4, 6), 3))


@mistake("not_in_optimizer", 1, "head.weight", "head.bias")
def head_left_out():
    model = network()
    train(model, optimizer=torch.optim.Adam(model.body.parameters()))


@mistake("not_in_optimizer", 1, "head.weight", "head.bias")
def head_replaced_after_the_optimizer():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model.head = nn.Linear(8, 3)
    train(model, optimizer=optimizer)


@mistake("not_in_optimizer", 1, "body.weight", "body.bias", "head.weight", "head.bias")
def step_never_called():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in fresh():
        optimizer.zero_grad()
        model(batch).sum().backward()


@mistake("not_in_optimizer", 1, "scales[last]")
def parameter_in_a_plain_dict():
    model = network()
    model.scales = {"last": nn.Parameter(torch.ones(2))}
    train(model, forward=lambda batch: model(batch) * model.scales["last"])


@mistake("no_gradient", 1, "body.weight", "body.bias")
def detached():
    model = network()
    train(model, forward=lambda batch: model.head(model.body(batch).detach()))


@mistake("no_gradient", 1, "0.weight", "0.bias")
def detached_in_a_list_of_layers():
    layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
    train(layers, forward=lambda batch: layers[1](layers[0](batch).detach()))


@mistake("no_gradient", 1, "adapter.down.weight", "adapter.up.weight")
def both_halves_of_lora_start_at_zero():
    model = network(adapter=Adapted())
    nn.init.zeros_(model.adapter.down.weight)
    train(model)


@mistake("no_gradient", 1, "body.weight", "body.bias", "head.weight", "head.bias")
def cleared_before_the_step():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in fresh():
        model(batch).sum().backward()
        optimizer.zero_grad()
        optimizer.step()


@mistake("never_updated", 1, "norm.weight")
def updates_lost_in_bfloat16():
    model = network(norm=nn.LayerNorm(8)).bfloat16()
    train(model, (batch.bfloat16() for batch in fresh()), torch.optim.Adam(model.parameters(), lr=1e-3))


@mistake("never_updated", 1)
def rate_far_too_small():
    model = network()
    train(model, optimizer=torch.optim.SGD(model.parameters(), lr=1e-12))


@mistake("never_updated", 7)
def schedule_shorter_than_the_run():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 6)
    train(model, fresh(20), optimizer, after=lambda _: schedule.step())


@mistake("gradients_not_cleared", 2, "body.weight", "body.bias", "head.weight", "head.bias")
def zero_grad_forgotten():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in fresh():
        model(batch).sum().backward()
        optimizer.step()


@mistake("gradients_not_cleared", 2)
def updated_by_hand_and_never_cleared():
    model = network()
    for batch in fresh():
        model(batch).sum().backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad


@mistake("training_in_eval", 21, "norm", "drop")
def left_in_eval():
    model = regularised()
    train(model, fresh(24), after=lambda step: step == 20 and evaluate(model))


@mistake("training_in_eval", 1, "norm", "drop")
def evaluated_before_training():
    evaluate(model := regularised())
    train(model)


class Dropping(nn.Module):
    def forward(self, batch):
        return nn.functional.dropout(batch, 0.2, self.training)


@mistake("training_in_eval", 4, "drop")
def left_in_eval_with_functional_dropout():
    train(model := network(drop=Dropping()), after=lambda step: step == 3 and evaluate(model))


@mistake("not_in_optimizer", 1, "body.weight", "body.bias", "head.weight", "head.bias")
def model_copied_after_the_optimizer():
    model = network()
    train(copy.deepcopy(model), optimizer=torch.optim.AdamW(model.parameters()))


@mistake("untied", 4, "first.weight", "second.weight")
def untied_during_training():
    def replace(step):
        if step == 3:
            model.second.weight = nn.Parameter(model.second.weight.detach().clone())

    train(model := tied(), after=replace)


@mistake("uninitialised", 0, "body.bias")
def bias_never_filled():
    model = network()
    model.body.bias = nn.Parameter(torch.empty(8))
    train(model)


@mistake("untied", 1, "first.weight", "second.weight")
def untied_by_loading():
    model = tied()
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    train(model)


@mistake("untied", 1, "first.weight", "second.weight")
def tied_through_data_and_cast():
    model = network(first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    model.second.weight.data = model.first.weight.data
    train(model.double(), (batch.double() for batch in fresh()))


if __name__ == "__main__":
    torch.manual_seed(0)
    (SOUND.get(sys.argv[1]) or MISTAKES[sys.argv[1]][0])()
