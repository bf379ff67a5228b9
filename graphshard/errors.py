"""The errors that graphshard raises."""


class GraphshardError(Exception):
    """The base of every error that graphshard raises on purpose."""


class InputError(GraphshardError):
    """A bad model, plan, flag or array. Commands exit with status 2."""


class AssumptionError(InputError):
    """Inputs break what a rewrite took for granted, though the original may run on them."""

    ADVICE = "if the original takes such inputs, rewrite it with them as --inputs"


class RunError(GraphshardError):
    """A rank failed or died. Commands exit with status 1."""
