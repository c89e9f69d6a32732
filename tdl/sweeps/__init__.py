"""Sweeps over settings and seeds.

A sweep passes through these folders in order, and each imports only those before it:

    grid/      An *experiment* is all that the results depend on. It splits into *variants*, within
               which only traced numbers vary.
    programs/  A *program* is a variant's runs as JAX functions and their inputs.
    execute/   A *plan* gives a program its engine, and cuts its runs into *blocks* of one shape.
               A finished block's arrays and notes are a *chunk*.
    results/   Chunks are gathered into a dataset.
    store/     The *store* is the directory that keeps plans and chunks, so that a sweep resumes.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
