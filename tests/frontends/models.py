"""PyTorch models for the front ends' tests."""

from collections import OrderedDict

from torch import nn


def small():
    layers = {
        "stem": nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        "relu": nn.ReLU(),
        "pool": nn.MaxPool2d(3, 2, 1),
        "grouped": nn.Conv2d(16, 32, 3, padding=2, dilation=2, groups=4),
        "up": nn.ConvTranspose2d(32, 8, 3, 2, 1, 1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(8 * 16 * 16, 10),
    }
    return nn.Sequential(OrderedDict(layers))


SMALL_TABLE = """\
name,op,height,width,channels,filters,kernel,stride,padding,dilation,groups,output_padding,bias,m,n,k,batch,type
stem,conv,32,32,3,16,3,2,1,,,,,,,,4,float32
pool,maxpool,16,16,16,,3,2,1,,,,,,,,4,float32
grouped,conv,8,8,16,32,3,1,2,2,4,,yes,,,,4,float32
up,conv_transpose,8,8,32,8,3,2,1,,,1,yes,,,,4,float32
fc,linear,,,,,,,,,,,,1,10,2048,4,float32
"""


class Block(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(channels, width, 3, width // channels, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(channels, width, 1, 2, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut[: 2 * (width != channels)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    layers = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(),
    }
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for stage, (channels, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(channels, width), Block(width, width))
    layers |= {
        "avgpool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(512, 1000),
    }
    return nn.Sequential(OrderedDict(layers))


def kernels(result):
    return [(kernel.layer, kernel.name, kernel.cycles) for kernel in result.kernels]
