"""The kernel for a posterior over weights, where log Z is out of reach."""

from __future__ import annotations

from ebmppl.density import exact
from ebmppl.density.batch import Batch
from ebmppl.density.families import Normal
from ebmppl.density.target import Values
from ebmppl.errors import check_count, quoted
from ebmppl.kernels import exchange
from ebmppl.kernels.sweeps import BlockGibbs
from ebmppl.ppl.assembly import Declaration
from ebmppl.ppl.checks import check_data
from ebmppl.ppl.data import Call
from ebmppl.ppl.host import Model
from ebmppl.ppl.parted_model import PartedModel
from ebmppl.ppl.reader import Reader
from ebmppl.ppl.samplers import Sampler, inner_kernel


class Exchange(Sampler):
    """The posterior over the sites that a model's rows share, such as weights, without log Z.

    Each step proposes new values by a random walk, which tunes itself in warm-up, and draws an
    auxiliary row for each row of data (Murray, Ghahramani and MacKay 2006). It is exact only if
    those are true draws from the model. Here they come from `num_steps` of `kernel`, started at the
    data, so it is APPROXIMATE until that is enough to forget the start; short of that, the
    posterior is too wide. Double `num_steps` and see that nothing moves. A random walk needs a
    number of steps that grows with the number of weights, so it suits up to some hundreds.

    `sample_stats` gains "acceptance_exchange", and "auxiliary_correlation" between the auxiliary
    rows and their starts, which `diagnose` checks. With covariates or one row, it shows only
    real-valued rows that never moved. "lp" is the log prior alone.

    Args:
        model: a model function with continuous priors before its plate of rows. Run it on the data.
        kernel: the kernel for the auxiliary rows, `BlockGibbs(model)` by default. It isn't tuned.
        num_steps: the steps that it takes for each proposal.
    """

    _why_it_stands_alone = "Exchange samples weights, and not layers. Use ebm.BlockGibbs(model)."

    def __init__(self, model: Model, kernel: Sampler | None = None, num_steps: int = 20) -> None:
        inner = BlockGibbs() if kernel is None else inner_kernel(self._host, kernel, "Exchange")
        super().__init__(model, exchange.Exchange(inner, check_count("num_steps", num_steps)))
        self._parts = PartedModel(self._host, model)

    def _reader(self) -> Reader:
        return self._parts.reader()

    def _read(self, call: Call) -> Declaration:
        if not self._parts.outline(call).latents:
            raise ValueError(
                "Exchange samples the sites that all rows share, but this model has none before "
                "its plate. Give the weights a prior with `sample`, or use ebm.BlockGibbs(model)."
            )
        declaration = super()._read(call)
        if unfit := [
            x.name for x in declaration.target.layers if x.family != Normal() or x.mask is not None
        ]:
            raise ValueError(
                "Exchange moves by a random walk, so the shared sites must be continuous and "
                f"free, which {quoted(unfit)} is not. Use ebm.BlockGibbs(ebm.normalized(model))."
            )
        recording = declaration.recording
        values = {name: recording.sites[name].value for name in declaration.target.names}
        rows = self._parts.rows(call, recording.values_of_params | values)
        check_data(rows.recording)
        exact.check_feasible(rows.batch.posterior, "Exchange's free energy")
        return declaration

    def _specialized(self, declaration: Declaration) -> Declaration:
        recording = declaration.recording

        def data_at(values: Values) -> Batch:
            sites = {name: declaration.to_site(name, x) for name, x in values.items()}
            call = recording.args, recording.kwargs
            return self._parts.rows(call, recording.values_of_params | sites).batch

        prior = vars(declaration.target)
        return declaration.with_target(
            exchange.Posterior(**prior, data_at=data_at, plate_shape=declaration.rows)
        )
