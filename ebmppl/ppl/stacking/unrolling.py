"""Turn what was learned without labels into a plain network."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ebmppl.arrays import detached, tree_leaves
from ebmppl.errors import check_count
from ebmppl.posteriors.stages import Stage, Unrolled
from ebmppl.ppl.data.sources import BLOCK_ROWS
from ebmppl.ppl.data.streams import open_data
from ebmppl.ppl.evaluation.codes import encode, read_dataset
from ebmppl.ppl.host.placement import on_its_device
from ebmppl.ppl.host.protocol import Host, Model
from ebmppl.ppl.stacking.layer_maps import coupled_stage, takes_them_as_they_are
from ebmppl.ppl.stacking.pretraining import Stack
from ebmppl.ppl.tracing.dataset_reader import data_reader, in_the_models_order


@on_its_device
def unroll(
    host: Host,
    source: Stack | Model,
    data: Any = None,
    *,
    num_outputs: int | None = None,
    decoder: bool = False,
    device: Any = None,
) -> Any:
    """A feed-forward network that starts from a stack's or a Boltzmann machine's weights.

    On Pyro it is a `torch.nn.Module`. On NumPyro it is a callable pytree, which `jax.grad` and
    Optax take as it is. `models.Classifier` trains either under `fit`. Its weights are copies,
    untied.

    Args:
        source: the result of `pretrain`, or a bound model whose layers are coupled in a chain. A
            label layer at the top of that gives logits.
        data: for a model, rows like those that it was trained on. What each layer got from the
            one above is replaced by its mean over these.
        num_outputs: the width of a further linear layer, which starts at 0.
        decoder: whether to go on through a stack's decoders, from the top down, to the means of
            the visible units: a deep auto-encoder (Hinton and Salakhutdinov 2006).
        device: such as "cuda" or "cuda:1". By default, that of the model's params.
    """
    if decoder and (num_outputs is not None or not isinstance(source, Stack)):
        raise ValueError("decoder=True needs the result of ebm.pretrain, and no num_outputs.")
    found = source.stages(decoder) if isinstance(source, Stack) else _chain(host, source, data)
    stages = [stage for stage in found if stage is not None]
    if len(stages) < len(found):
        raise ValueError(
            "Only layers that one pass computes can be unrolled: RBMs, and learners under the "
            "built-in layer of PSDGuide or AutoencoderGuide, which observe their data unchanged. "
            "Max-pooling has no decoder. For fixed features from any stack, use its encode; for an "
            "encoder of your own, ebm.update_module."
        )
    if num_outputs is not None:
        top = stages[-1]
        width = top.activated(top.bias).shape[-1]
        weight = host.ops.asarray(
            np.zeros((width, check_count("num_outputs", num_outputs))), top.bias
        )
        stages.append(Stage(weight, weight[0], "linear"))
    return host.module(detached(Unrolled(tuple(stages))))


def _chain(host: Host, model: Model, data: Any) -> list[Stage | None]:
    """The stages of a model whose layers are coupled in a chain, from its visible layer up."""
    if data is None:
        raise ValueError("To unroll a model, pass some rows of its data too: unroll(model, data).")
    source = in_the_models_order(data_reader(host, model), open_data(data))[0]
    rows = source[:BLOCK_ROWS]
    batch, codes = read_dataset(host, model, rows, None).first.batch, encode(host, model, rows)
    target, order = batch.model, list(batch.visible)
    while len(above := target.neighbours(order[-1]) - set(order)) == 1:
        order += above
    if len(batch.visible) > 1 or batch.has_covariates or len(order) < len(target.layers):
        raise ValueError(
            "A model can be unrolled if its layers form a chain from one visible layer, with no "
            "covariates. Leave any labels out of data."
        )
    if not takes_them_as_they_are(batch, tree_leaves(rows)[0]):
        return [None]
    means = {name: target[name].flattened(x).mean(0) for name, x in codes.items()}
    stages = []
    for level, name in enumerate(order[1:], start=1):
        layer = target.with_fields(target[name], {n: means[n] for n in order[level + 1 :]})
        stage = coupled_stage(target, [order[level - 1]], layer)
        stages.append(stage and replace(stage, is_pooled=stage.is_pooled and name == order[-1]))
    is_label = layer.family.event_dim and layer.num_groups == 1 and not layer.family.is_pooled
    if stages[-1] is not None and is_label:
        stages[-1] = replace(stages[-1], activation="linear")
    return stages
