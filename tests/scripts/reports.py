"""Small models of public bug reports: python reports.py NAME [ARGUMENT]. Each names its report."""

import glob
import os
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset


def regressor():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, batches):
    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches:
        descend(optimizer, model(batch).square().mean())


def schedule_stepped_for_each_batch():
    """github.com/Lornatang/SRGAN-PyTorch/issues/1: a schedule that counts epochs is stepped after every batch."""
    model, epochs = regressor(), 4
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=epochs // 2, gamma=0.1)
    for batch in torch.randn(epochs * 15, 4, 6):
        descend(optimizer, model(batch).square().mean())
        schedule.step()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = [nn.Linear(6, 6) for _ in range(2)], nn.Linear(6, 1)

    def forward(self, batch):
        for layer in self.hidden:
            batch = layer(batch).tanh()
        return self.head(batch)


def layers_in_a_plain_list():
    """github.com/pytorch/pytorch/issues/715: `parameters()` does not look into a list."""
    fit(Stack(), torch.randn(6, 4, 6))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 6).requires_grad_(False)
        self.adapters, self.head = nn.ModuleList(nn.Linear(6, 6) for _ in range(2)), nn.Linear(6, 1)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for adapter in self.adapters:
            hidden = checkpoint(adapter, hidden, use_reentrant=True)
        return self.head(hidden)


def checkpointing_behind_frozen_embeddings():
    """github.com/microsoft/LoRA/issues/120: no gradient enters a reentrant checkpoint whose input needs none."""
    fit(Checkpointed(), torch.randint(10, (6, 4)))


def angle_of_equal_directions():
    """github.com/pytorch/pytorch/issues/61810: acos is finite at 1, and its derivative is not."""
    model = nn.Linear(6, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (one, other) in enumerate(torch.randn(5, 2, 16, 6), 1):
        cosine = functional.cosine_similarity(model(one), model(one if step == 3 else other))
        descend(optimizer, cosine.clamp(-1, 1).acos().mean())


def adam_in_float16():
    """github.com/afiaka87/glide-finetune/issues/5: Adam's eps of 1e-8 is zero in float16."""
    fit(regressor().half(), torch.randn(4, 4, 6).half() / 100)


def split_of_a_listing(folder):
    """github.com/ge-xing/SegMamba/issues/43: a seeded shuffle splits the files in the order that glob gave."""
    paths = glob.glob(os.path.join(folder, "*.npy"))
    np.random.default_rng(0).shuffle(paths)
    fit(regressor(), [torch.from_numpy(np.load(path)) for path in paths[:4]])


class Pipeline:
    def __init__(self, seed=None):
        self.generator = np.random.default_rng(seed)

    def __call__(self, batch):
        return batch * self.generator.uniform(0.5, 1.5)


def augmenter_with_its_own_generator():
    """github.com/albumentations-team/albumentations/issues/2332: the global seeds do not reach the pipeline."""
    np.random.seed(0)
    fit(regressor(), map(Pipeline(), torch.randn(4, 4, 6)))


def loss_scale_not_saved(path):
    """github.com/huggingface/transformers/issues/34053: a resumed run starts again from the first loss scale."""
    model, batches, start = regressor(), torch.randn(12, 4, 6), 0
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    if os.path.exists(path):
        saved, start = torch.load(path), 9
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    for step, batch in enumerate(batches[start:], start + 1):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 9:
            torch.save([model.state_dict(), optimizer.state_dict()], path)


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full([6], float(index)) + torch.randn(6)


def noise_drawn_in_workers():
    """github.com/pytorch/pytorch/issues/7068: with every seed set, the result depends on the number of workers."""
    fit(regressor(), DataLoader(Noisy(), batch_size=4))


def clipping_of_a_spent_iterator():
    """github.com/PixArt-alpha/PixArt-alpha/pull/160: the optimizer uses up the iterator, so nothing is clipped."""
    model = regressor()
    trainable = filter(lambda parameter: parameter.requires_grad, model.parameters())
    optimizer = torch.optim.Adam(trainable)
    for batch in torch.randn(6, 4, 6):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(trainable, 0.01)
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
