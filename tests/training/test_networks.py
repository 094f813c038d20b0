from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from trt_skin.errors import TrtSkinError
from trt_skin_training.configs import SEGMENTER_PRESETS, ClassifierConfig
from trt_skin_training.networks import blocks
from trt_skin_training.networks.afcf import AFCFNet
from trt_skin_training.networks.backbone import make_backbone
from trt_skin_training.networks.crop import Box, Crop, Sampling
from trt_skin_training.networks.pretrained import lighten_fine_tuning
from trt_skin_training.networks.rounding import round_weights
from trt_skin_training.networks.saliency import SaliencyNet

PAPER = SEGMENTER_PRESETS["paper"]
BLOCKS = {
    "scfc": blocks.SCFCConv,
    "fsf": blocks.FSFConv,
    "farm": blocks.FARM,
    "aggregation": blocks.Aggregation,
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_the_papers_configuration_has_the_papers_size_and_cost():
    network = AFCFNet(PAPER).eval()
    with FlopCounterMode(display=False) as counter:
        assert network(torch.zeros(1, 3, 256, 256)).shape == (1, 256, 256)
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(0.39e6, rel=0.15)
    assert counter.get_total_flops() / 2 == pytest.approx(0.41e9, rel=0.15)


@pytest.mark.parametrize("absent", [None, *BLOCKS])
def test_each_block_can_be_left_out_and_all_the_rest_learns(absent):
    network = AFCFNet(replace(PAPER, frame_size=224, size=112, **{absent: False} if absent else {}))
    kinds = {type(module) for module in network.modules()}
    assert {name for name, kind in BLOCKS.items() if kind not in kinds} == {absent} - {None}
    network(255 * torch.rand(2, 3, 224, 224)).square().mean().backward()
    assert [name for name, p in network.named_parameters() if not p.grad.any()] == []


def test_the_shipped_preset_keeps_every_block():
    network = AFCFNet(SEGMENTER_PRESETS["shipped"]).eval()
    assert set(BLOCKS.values()) <= {type(module) for module in network.modules()}
    assert network(torch.zeros(1, 3, 224, 224)).shape == (1, 56, 56)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"widths": (4, 7, 8)}, "even"),
        ({"size": 100}, "divide"),
        ({"size": 16}, "deepest stride"),
        ({"first_stride": 2}, "first stride"),
    ],
)
def test_an_impossible_shape_is_refused_with_its_cause(change, cause):
    with pytest.raises(TrtSkinError, match=cause):
        replace(PAPER, **change)


def test_aggregation_equals_the_papers_order_of_steps():
    block = blocks.Aggregation(4, (16, 8))
    finest, coarser = torch.randn(2, 4, 16, 16), [torch.randn(2, 16, 4, 4), torch.randn(2, 8, 8, 8)]
    ecas, convs = zip(*block.branches, strict=True)
    joined = torch.cat(
        [blocks.enlarge(e(x), finest) for e, x in zip(ecas, coarser, strict=True)], 1
    )
    mixed = F.conv2d(joined, torch.cat([c.weight for c in convs], 1), sum(c.bias for c in convs))
    torch.testing.assert_close(block(finest, coarser), finest + mixed)


def disc(x, y, radius):
    axis = (torch.arange(112) + 0.5) / 112
    return 200 * (radius - ((axis - x) ** 2 + (axis[:, None] - y) ** 2).sqrt())[None]


@pytest.mark.parametrize(
    ("logits", "box"),
    [
        (disc(0.45, 0.6, 0.25), [0.1, 0.25, 0.8, 0.95]),
        (disc(0.1, 0.5, 0.08), [0, 0.2, 0.6, 0.8]),
        (disc(0.5, 0.5, 0.9), [0, 0, 1, 1]),
        (torch.full((1, 56, 56), -9.0), [0, 0, 1, 1]),
    ],
)
def test_the_box_surrounds_the_lesion_within_the_frame(logits, box):
    assert Box()(logits)[0].tolist() == pytest.approx(box, abs=0.012)


def test_the_box_does_not_jump_as_a_lesion_fades():
    boxes = Box()(torch.cat([disc(0.3, 0.3, r) for r in torch.linspace(0, 0.08, 400)]))
    assert (boxes[0] - boxes[-1]).abs().max() > 0.3
    assert boxes.diff(dim=0).abs().max() < 0.02


def test_the_crop_is_bilinear_sampling():
    images, box = torch.rand(1, 3, 32, 32), torch.tensor([[0.1, 0.3, 0.9, 1.0]])
    theta = torch.tensor([[[0.8, 0, 0.0], [0, 0.7, 0.3]]])
    grid = F.affine_grid(theta, [1, 3, 40, 40], align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(Crop()(images, Sampling(32, 40)(box)), expected)


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("mobilenetv3_large_100", 960),
        ("mobilenetv4_conv_small", 960),
        ("efficientnet_b0", 1280),
        ("resnet50", 2048),
        ("densenet201", 1920),
    ],
)
def test_backbones_give_pooled_features_and_stay_trainable(name, features):
    backbone = make_backbone(ClassifierConfig(name)).eval()
    lighten_fine_tuning(backbone)
    assert backbone(torch.zeros(2, 3, 64, 64)).shape == (2, features)
    sizes = [(p.numel(), p.requires_grad) for p in backbone.parameters()]
    assert 0.9 < sum(n for n, trained in sizes if trained) / sum(n for n, _ in sizes) < 1


@pytest.mark.parametrize(
    "names",
    [
        "test_vit,test_convnext",
        "test_mambaout, test_nfnet,test_maxvit",
        "vgg11",
        "swin_s3_tiny_224",
    ],
)
def test_any_list_of_timm_networks_gives_its_features_side_by_side(names):
    backbone = make_backbone(ClassifierConfig(names, crop_size=64)).eval()
    assert len(backbone.sizes) == names.count(",") + 1
    assert backbone(torch.zeros(2, 3, 64, 64)).shape == (2, sum(backbone.sizes))


def test_the_saliency_cnn_has_the_papers_three_convolutions():
    network = SaliencyNet(SEGMENTER_PRESETS["khan"])
    filters = [tuple(p.shape) for p in network.parameters() if p.ndim > 1]
    assert filters == [(64, 3, 3, 3), (64, 64, 3, 3), (128, 64, 3, 3)]
    assert network(torch.zeros(1, 3, 224, 224)).shape == (1, 112, 112)


def test_rounded_weights_give_the_same_answers_and_can_still_be_trained():
    network, x = AFCFNet(replace(PAPER, frame_size=64, size=64)), 255 * torch.rand(8, 3, 64, 64)
    with torch.no_grad():
        for _ in range(40):
            training = network(x)
        before = network.eval()(x)
        round_weights(network, x)
        assert all(
            torch.equal(p, p.half().bfloat16().float()) for p in network.parameters() if p.ndim > 1
        )
        assert (network(x) - before).abs().mean() < 0.1 * before.std()
        assert (network.train()(x) - training).abs().mean() < 0.1 * training.std()


def test_a_filter_whose_input_has_died_is_rounded_to_its_constant_output():
    conv, norm = torch.nn.Conv2d(2, 2, 3, groups=2, bias=False), torch.nn.BatchNorm2d(2)
    network, x = torch.nn.Sequential(conv, norm).eval(), torch.randn(1, 2, 8, 8)
    with torch.no_grad():
        x[:, 0], conv.weight[0], norm.running_var[0], norm.weight[0], norm.bias[0] = 0, 158, 0, 4, 1
        before = network(x)
        round_weights(network, x)
        assert torch.allclose(network(x), before, atol=0.02)
        assert torch.equal(network(x + 1)[:, 0], before[:, 0])


def test_a_bare_assertion_in_timm_becomes_a_message(monkeypatch):
    monkeypatch.setattr("timm.create_model", Mock(side_effect=AssertionError))
    with pytest.raises(TrtSkinError, match=r"cannot load resnet50 \(AssertionError\)"):
        make_backbone(ClassifierConfig("resnet50"))
