"""The classifier's feature extractor."""

from torch import Tensor, nn

from trt_skin_training.configs import ClassifierConfig
from trt_skin_training.networks import pretrained


class Backbone(nn.Module):
    """RGB crops in 0 to 255, [B, 3, crop, crop] → pooled features, [B, feature_size]."""

    def __init__(self, config: ClassifierConfig, download: bool = False) -> None:
        super().__init__()
        self.config = config
        self.normalize, network = pretrained.create(config.backbone, download, num_classes=0)
        self.feature_size: int = network.num_features
        if network.head_hidden_size != network.num_features:
            # MobileNets have a layer after the pooling, which is a third of their weights.
            network.conv_head = network.norm_head = nn.Identity()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network.forward_features(self.normalize(x)).mean((2, 3))
