"""Models for the tests of pictures, and ways to read a picture back."""

import xml.etree.ElementTree as ElementTree

import torch
from support import as_if_trained
from torch import nn

import eagertrace as et

SVG = "{http://www.w3.org/2000/svg}"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(self.act(x * 2)))
        y += x
        return self.act(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GELU())
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(4, 2)

    def forward(self, image):
        x = self.stem(image)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


def net():
    return as_if_trained(Net()).requires_grad_(False)


def image():
    return torch.randn(2, 3, 6, 6)


def captured():
    return et.capture(net(), image())


class Branches(nn.Module):
    """Its picture is wider than a narrow window, and more so when a branch is opened."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(Block() for _ in range(6))

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches])


def wide():
    return et.capture(as_if_trained(Branches()).requires_grad_(False), torch.ones(1, 4, 2, 2))


def texts(picture):
    return [element.text for element in ElementTree.fromstring(picture.svg()).iter(f"{SVG}text")]


def tooltips(picture):
    return [element.text for element in ElementTree.fromstring(picture.svg()).iter(f"{SVG}title")]
