"""Matrix factorisation with the BPR loss (Rendle et al., UAI 2009)."""

from collections.abc import Mapping

from torch import Tensor

from bundlerec.models.base import Step
from bundlerec.models.pairs import PairConfig, PairModel
from bundlerec.settings import default


class MfbprConfig(PairConfig):
    weight_decay: float = default(PairConfig, "weight_decay", 3e-5)
    averaging: float = default(PairConfig, "averaging", 0.8)
    patience: int = default(PairConfig, "patience", 15)


class Mfbpr(PairModel):
    Config = MfbprConfig

    def vectors(self, rows: Mapping[str, Tensor], step: Step | None = None) -> tuple[Tensor, Tensor]:
        return rows["users"], rows["bundles"]
