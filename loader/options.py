"""The arguments that the dataset, the stream and the loader share. docs/loading.md explains them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from shardmill.loader.batch import Shift
from shardmill.loader.order.options import BUFFER_SIZE, OrderOptions
from shardmill.loader.reader import FileOptions, Location
from shardmill.loader.recipe.recipe import Data, RecipeOptions
from shardmill.schemas.columns import IGNORE_INDEX


@dataclass(kw_only=True, repr=False)
class RowOptions(FileOptions):
    """Which rows a rank gets, and with which labels."""

    split: str = "train"
    shuffle: bool | None = None
    buffer_size: int = BUFFER_SIZE
    seed: int = 0
    drop_last: bool | None = None
    rank: int | None = None
    world_size: int | None = None
    isolate_documents: bool | None = None
    shift: Shift = False
    ignore_index: int = IGNORE_INDEX

    def for_order(self, lanes: int | None = None) -> OrderOptions:
        return OrderOptions.decide(
            self.split, self.shuffle, self.drop_last, self.buffer_size, self.seed, lanes
        )


@dataclass(repr=False)
class DatasetOptions(RowOptions):
    data: Location | Sequence[Location]


@dataclass(repr=False)
class StreamOptions(RecipeOptions, RowOptions):
    data: Data
    batch_size: int
    _: KW_ONLY
    lanes: int | None = None
    endless: bool = False
    seq_len: int | None = None
    flatten: bool = False
    with_ids: bool = False
