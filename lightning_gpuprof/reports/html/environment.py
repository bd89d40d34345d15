"""Fills in the templates, and is the only module that imports Jinja. Each page is one file that needs no other."""

import functools

import jinja2

from lightning_gpuprof import units
from lightning_gpuprof.analysis.totals.rollup import label
from lightning_gpuprof.reports.run.findings import saving, short_source


def render(template: str, **context: object) -> str:
    """The page that this template gives. Every value is escaped, as layer and kernel names contain ``<``."""
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_gpuprof.reports.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(scaled=units.scaled, seconds=units.seconds, percent=units.percent, plural=units.plural)
    environment.filters.update(duration=units.duration, label=label, saving=saving, short_source=short_source)
    return environment
