"""From the flags that clean a corpus to the steps of curation/."""

from collections.abc import Sequence

from shardmill.pipelines.curation.filters import Fraction, PartitionBy, Template, Where, compile_all
from shardmill.pipelines.curation.steps import Step, Steps, columns_of
from shardmill.pipelines.curation.transforms import pack_transforms
from shardmill.pipelines.kinds.base import Kind
from shardmill.schemas.config import DataConfig
from shardmill.schemas.manifest import RecipeStep


def steps_for(
    config: DataConfig, kind: Kind, text_columns: Sequence[str], folder: str
) -> tuple[Steps, list[RecipeStep]]:
    """The steps, and what the manifest says of them.

    `text_columns` are the source's, which a plug-in may choose for itself. Workers must see `folder`.
    """
    steps: list[Step] = list(map(Where, config.where))
    recipe = [RecipeStep(step="where", value=expression) for expression in config.where]
    if config.template:
        steps.append(Template(config.template))
        recipe.append(RecipeStep(step="template", value=config.template))
    else:
        steps.append(kind.take_step(text_columns, columns_of(steps)))
    if config.fraction:
        steps.append(Fraction(config.fraction))
        recipe.append(RecipeStep(step="fraction", value=str(config.fraction)))
    transforms, partition_by = None, None
    if template := kind.settings.partition_by:
        partition_by = PartitionBy(template, kind.settings.markers)
    if config.transform:
        transforms = pack_transforms(
            config.transform, text_columns, columns_of(steps, partition_by), f"{folder}/transforms"
        )
        recipe = [*transforms.recipe, *recipe]
    expressions = compile_all(config.where, config.template, template)
    fetched = columns_of(steps, partition_by)
    read = [name for name in fetched if any(name in each.variables for each in expressions)]
    named = [
        name
        for name in read
        if any(name in each.variables.keys() - each.alternatives for each in expressions)
    ]
    return Steps(steps, transforms, named, None, text_columns, partition_by, read), recipe
