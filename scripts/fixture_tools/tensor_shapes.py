"""Records the names and shapes of the tensors that transformers saves for a published config."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from fixture_tools.checkpoint import get_auto_class

TENSORS_FILE = "tensors.json"
# A component of a tensor name that is a layer or expert index.
INDEX_PATTERN = re.compile(r"(?<=\.)\d+(?=\.)")


def format_index_set(indices: Iterable[int]) -> str:
    """Formats 0, 1, 2 and 4 as `{0-2,4}`."""
    ranges = []
    for _, entries in itertools.groupby(enumerate(sorted(indices)), lambda entry: entry[1] - entry[0]):
        run = [index for _, index in entries]
        ranges.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return "{" + ",".join(ranges) + "}"


def merge_indexed_names(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Merges the names that differ only in their indices and have the same shape."""
    groups = defaultdict(list)
    for name, shape in shapes.items():
        groups[INDEX_PATTERN.sub("{}", name), shape].append([int(index) for index in INDEX_PATTERN.findall(name)])

    merged_shapes = {}
    for (pattern, shape), index_lists in groups.items():
        index_sets = [set(indices) for indices in zip(*index_lists, strict=True)]
        if math.prod(map(len, index_sets)) != len(index_lists):
            raise ValueError(f"the indices of {pattern} are not a Cartesian product")
        merged_shapes[pattern.format(*map(format_index_set, index_sets))] = shape
    return merged_shapes


def write_tensor_shapes(directory: Path) -> None:
    """Writes TENSORS_FILE for the `config.json` in `directory`."""
    config = AutoConfig.from_pretrained(directory)
    with torch.device("meta"):
        model = get_auto_class(hasattr(config, "text_config")).from_config(config)

    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    shapes = {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, tensors).items()}
    lines = [f'  "{name}": {json.dumps(shape)}' for name, shape in sorted(merge_indexed_names(shapes).items())]
    (directory / TENSORS_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n")
