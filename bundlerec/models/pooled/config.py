"""The settings of `pooled`."""

from pydantic import Field, NonNegativeFloat

from bundlerec.models.common.history import HistoryConfig
from bundlerec.models.common.softmax import SoftmaxSettings
from bundlerec.models.common.tower import PoolingSettings


class PooledSettings(PoolingSettings, SoftmaxSettings):
    hide_share: float = Field(0.6, gt=0, le=1, description="of a user's bundles, hidden and predicted")
    item_share: float = Field(0.2, ge=0, le=1, description="of a user's items, hidden and predicted")
    item_weight: NonNegativeFloat = Field(0.3, description="of the loss on those items")


class PooledConfig(PooledSettings, HistoryConfig):
    pass
