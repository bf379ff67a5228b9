"""onnxruntime's providers, SessionOptions and RunOptions: each setting is honoured or refused."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnxruntime as ort

from graphshard.dropin import config_keys
from graphshard.errors import InputError, RunError
from graphshard.runtime.engine import DISABLED_OPTIMIZERS, SHRINKAGE, SessionSettings
from graphshard.runtime.providers import PROVIDERS, Cuda, Provider

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
_WARNING = 2  # the level of logging that onnxruntime starts with

# Those that must be left as they are, and what to do in their place.
_FIXED = {
    "enable_profiling": "give `run` a file as profile=",
    "optimized_model_filepath": "no rank has the whole model",
    "execution_mode": "a rank's collectives must run in order",
    "execution_order": "a rank's collectives must run in order",
    "use_per_session_threads": "each rank is a process, with threads of its own",
}
_PASSED_ON = (
    "graph_optimization_level",
    "enable_cpu_mem_arena",
    "enable_mem_reuse",
    "use_deterministic_compute",
)


def choose_provider(
    providers: Providers | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    provider: str | None,
) -> str | None:
    """Our name for the first of `providers` that is installed. `provider` must agree."""
    if isinstance(providers, str):
        raise InputError(f"give the providers as a list, such as [{providers!r}]")
    entries = [(each, {}) if isinstance(each, str) else each for each in providers or ()]
    if providers and provider_options:
        if len(provider_options) != len(entries):
            raise InputError("give provider_options a dict for each of the providers")
        pairs = zip(entries, provider_options, strict=True)
        entries = [(name, {**own, **(more or {})}) for (name, own), more in pairs]
    elif any(provider_options or ()):
        raise InputError("provider_options needs the list of providers that it is for")
    ours = {kind.ort_name: name for name, kind in PROVIDERS.items()}
    # Azure's is in every list of available providers, and runs no node of a model.
    entries = [entry for entry in entries if entry[0] != "AzureExecutionProvider"]
    for name, _ in entries:
        if name not in ours:
            raise refusal(f"the provider {name}", f"choose from {', '.join(ours)}")
    if entries[1:] and entries[0][0] == Cuda.ort_name not in ort.get_available_providers():
        warnings.warn(f"{Cuda.ort_name} is not installed: using {entries[1][0]}", stacklevel=3)
        del entries[0]
    if not entries:
        return provider
    name, options = entries[0]
    for key, value in options.items():
        if (key, str(value)) != ("device_id", "0") or name == Provider.ort_name:
            raise refusal(f"the option {key} of {name}", "each rank sets up its own device")
    if provider is not None and str(provider).strip().lower() != ours[name]:
        raise InputError(f"provider={provider!r} and providers=[{name!r}] differ: give one")
    return ours[name]


def session_settings(
    options: ort.SessionOptions, disabled_optimizers: Collection[str] | None
) -> SessionSettings:
    """What the ranks' sessions take over. A memory pattern only saves time, and they need none."""
    if not isinstance(options, ort.SessionOptions):
        raise InputError(f"sess_options is {options!r}: give an onnxruntime.SessionOptions")
    usual = ort.SessionOptions()
    for name, advice in _FIXED.items():
        if getattr(options, name) != getattr(usual, name):
            raise refusal(f"SessionOptions.{name}", advice)
    _check_logging(options)
    if options.has_providers():
        raise refusal("SessionOptions.add_provider", "give providers=")
    for key in _entries(options.get_session_config_entry, config_keys.REFUSED):
        raise refusal(f"the session config entry {key}", "leave it out")
    changed = (name for name in _PASSED_ON if getattr(options, name) != getattr(usual, name))
    entries = _entries(options.get_session_config_entry, config_keys.HONOURED)
    if disabled_optimizers:
        names = [entries.get(DISABLED_OPTIMIZERS, ""), *sorted(disabled_optimizers)]
        entries[DISABLED_OPTIMIZERS] = ";".join(filter(None, names))
    return SessionSettings({name: int(getattr(options, name)) for name in changed}, entries)


def check_run_options(options: ort.RunOptions) -> None:
    if not isinstance(options, ort.RunOptions):
        raise InputError(f"run_options is {options!r}: give an onnxruntime.RunOptions")
    if options.terminate:
        raise RunError("the run was not started, since RunOptions.terminate is set")
    _check_logging(options)
    if options.only_execute_path_to_fetches:
        raise refusal("RunOptions.only_execute_path_to_fetches", "the ranks run the whole graph")
    if _entries(options.get_run_config_entry, ["gpu_graph_id"]):
        raise refusal("the run config entry gpu_graph_id", "the ranks capture no graph")


def arenas_to_shrink(options: ort.RunOptions) -> list[str]:
    """Their kinds of device. Each rank has a number of its own for that."""
    listed = _entries(options.get_run_config_entry, [SHRINKAGE]).get(SHRINKAGE, "")
    return [arena.partition(":")[0] for arena in listed.split(";") if arena]


def refusal(what: str, advice: str) -> InputError:
    return InputError(f"a sharded Session cannot honour {what}: {advice}")


def _check_logging(options: ort.SessionOptions | ort.RunOptions) -> None:
    if 0 <= options.log_severity_level < _WARNING:
        what = f"{type(options).__name__}.log_severity_level={options.log_severity_level}"
        raise refusal(what, "the ranks log nothing, and raise their errors")


def _entries(get: Callable[[str], str], keys: Sequence[str]) -> dict[str, str]:
    found = {}
    for key in keys:
        with suppress(RuntimeError):  # it is not set
            found[key] = get(key)
    return found
