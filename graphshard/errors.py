"""The errors that graphshard raises."""


class GraphshardError(Exception):
    """The base of every error that graphshard raises on purpose."""


class InputError(GraphshardError):
    """A bad model, plan, flag or array. Commands exit with status 2."""


class RunError(GraphshardError):
    """A rank failed or died. Commands exit with status 1."""
