"""An entry of a protocol's `stages`."""

from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from harness.config.augmentation import Attack
from harness.config.validation import Distinct, OneOrMore, Settings, optional_field

Names = Annotated[OneOrMore[str], Distinct]
# The tags are not valid dataset names, so that no error location mistakes one for a key.
NamesOrWeights = Annotated[
    Annotated[Names, Tag("[]")] | Annotated[dict[str, Annotated[float, Field(gt=0)]], Tag("{}")],
    Discriminator(lambda value: "{}" if isinstance(value, dict) else "[]"),
]


class StageConfig(Settings):
    parent: str | None = Field(None, alias="from")
    """An earlier stage whose weights initialize this one. Without `train_on`, they are only tested."""
    train_on: NamesOrWeights = []
    """The datasets to train on: a list to concatenate, or a mapping from each to its sampling weight."""
    val_on: Names = optional_field([])
    """The datasets to validate on. One without a `split` is used in full. Default: those of `train_on`."""
    test_on: Names = []
    """The datasets whose test splits become leaderboard columns."""
    attacks: Annotated[OneOrMore[Attack], Distinct] = []
    """Perturbations to test under, besides clean images, such as `jpeg 90` or `jpeg 75 + noise 30`."""
    train: dict[str, Any] = {}
    """Overrides of the protocol's `train`, merged key by key."""

    @model_validator(mode="after")
    def _validate_stage(self) -> Self:
        if not (self.train_on or self.parent or self.test_on):
            raise ValueError("a stage needs 'train_on', 'test_on' or 'from'")
        if self.train and not self.train_on:
            raise ValueError("'train' has no effect without 'train_on'; add that or remove this")
        if self.val_on and self.parent and not self.train_on:
            raise ValueError(
                f"without 'train_on', the stage keeps the threshold of '{self.parent}'; move 'val_on' there"
            )
        if self.attacks and not self.test_on:
            raise ValueError("'attacks' act on test images; add 'test_on', or put them under train.augment")
        return self

    @property
    def sampling_weights(self) -> dict[str, float]:
        """The weight of each dataset of `train_on`; empty if it is a list."""
        return self.train_on if isinstance(self.train_on, dict) else {}

    @property
    def validation_datasets(self) -> list[str]:
        return self.val_on or list(self.train_on)
