"""The guides, and the probe of their codes, on Pyro."""

from ebmppl.ppl import guides, probe
from ebmppl.pyro.host import HOST


class MAPGuide(guides.MAPGuide):
    __doc__ = guides.MAPGuide.__doc__
    _host = HOST


class MeanFieldGuide(guides.MeanFieldGuide):
    __doc__ = guides.MeanFieldGuide.__doc__
    _host = HOST


class PSDGuide(guides.PSDGuide):
    __doc__ = guides.PSDGuide.__doc__
    _host = HOST


class LISTAGuide(guides.LISTAGuide):
    __doc__ = guides.LISTAGuide.__doc__
    _host = HOST


class AmortizedGuide(guides.AmortizedGuide):
    __doc__ = guides.AmortizedGuide.__doc__
    _host = HOST


class AutoencoderGuide(guides.AutoencoderGuide):
    __doc__ = guides.AutoencoderGuide.__doc__
    _host = HOST


class LinearProbe(probe.LinearProbe):
    __doc__ = probe.LinearProbe.__doc__
    _host = HOST
