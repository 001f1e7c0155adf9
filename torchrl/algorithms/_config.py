"""Composes a recipe's YAML with Hydra, and checks the result once, into plain values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, cast

import pydantic
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BeforeValidator, Field

from torchrl._checks import suggestion

# These values are text whatever they contain, so Hydra's grammar never sees them.
_TEXT_KEYS = ("env", "run_dir", "preset")
_QUOTED = re.compile("'([^']*)'")


class ConfigError(ValueError):
    """A setting that cannot work. The message says what to change."""


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_NUMBER = BeforeValidator(_not_a_flag)
Count = Annotated[int, _NUMBER, Field(ge=1)]
CountOrZero = Annotated[int, _NUMBER, Field(ge=0)]
Positive = Annotated[float, _NUMBER, Field(gt=0)]
NonNegative = Annotated[float, _NUMBER, Field(ge=0)]
Fraction = Annotated[float, _NUMBER, Field(ge=0, le=1)]


class Settings(pydantic.BaseModel):
    """What every recipe has. `_common.yaml` gives the defaults, and says what each means."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    algorithm: str
    env: str
    env_kwargs: dict[str, Any]
    preset: str | None
    seed: Annotated[CountOrZero, Field(lt=2**32)]
    frames: Count
    threads: Annotated[Count, Field(le=1024)]
    run_dir: str | None
    num_envs: Count
    max_episode_steps: Count | None
    eval_episodes: Count
    eval_every: Count | None
    report_every: Count
    hidden: list[Count]
    activation: Literal["relu", "tanh", "elu", "silu"]
    lr: Positive
    anneal_lr: bool
    max_grad_norm: Positive | None
    gamma: Fraction

    _overridden: frozenset[str] = frozenset()

    def _refuse_override(self, key: str, reason: str) -> None:
        """For a setting that can have no effect in this run. A default or a preset's value may stay."""
        if key in self._overridden:
            raise ConfigError(f"{key}={getattr(self, key)} would have no effect: {reason}.")


@contextmanager
def _own_hydra() -> Iterator[None]:
    """A Hydra that finds the recipes' files, even inside a script that Hydra has started."""
    outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with initialize_config_module("torchrl.algorithms", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def _sorted_overrides(overrides: Sequence[str], known: list[str]) -> tuple[dict[str, str | None], list[str]]:
    texts: dict[str, str | None] = {}
    others = []
    for override in overrides:
        key, equals, value = override.partition("=")
        key = key.lstrip("+")
        if not equals or not value:
            raise ConfigError(f"Expected key=value, such as seed=1, got {override!r}.")
        top, _, rest = key.partition(".")
        if top not in known:
            raise ConfigError(f"There is no setting {top!r}.{suggestion(top, known)} Known: {', '.join(known)}.")
        if rest and top not in ("env_kwargs", "hidden"):
            raise ConfigError(f"There is no setting {key!r}: {top!r} is a single value.")
        if key in _TEXT_KEYS:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            texts[key] = value[1:-1] if is_quoted else None if value == "null" else value
        else:
            others.append(f"{'++' if top == 'env_kwargs' else ''}{key}={value}")
    return texts, others


def _layers(name: str, texts: Mapping[str, str | None]) -> Any:
    """The defaults, under the values tuned for the env, under the preset."""
    file: Any = OmegaConf.to_container(compose(name))
    tuned, presets = file.pop("tuned", {}), file.pop("presets", {})
    preset = texts.get("preset")
    if preset is not None and preset not in presets:
        raise ConfigError(
            f"{name} has no preset {preset!r}.{suggestion(preset, presets)} Known: {', '.join(presets) or 'none'}."
        )
    chosen = presets.get(preset, {})
    env = texts.get("env") or chosen.get("env") or file["env"]
    return OmegaConf.merge(file, tuned.get(env.removeprefix("native/"), {}), chosen)


def compose_settings(name: str, schema: type[Settings], overrides: Sequence[str]) -> Settings:
    if isinstance(overrides, str):
        raise TypeError("overrides must be a list of key=value strings.")
    texts, others = _sorted_overrides(overrides, [key for key in schema.model_fields if key != "algorithm"])
    with _own_hydra():
        layers = _layers(name, texts)
        ConfigStore.instance().store("torchrl_layers", layers)
        values = _overridden_layers(others)
    settings = _validated(schema, values | texts | {"algorithm": name})
    settings._overridden = frozenset(key for key in values if values[key] != layers[key])
    return settings


def stored_settings(name: str, schema: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """The settings of a saved run. One that the recipe has gained since then takes its default."""
    with _own_hydra():
        defaults = OmegaConf.to_container(_layers(name, {}), resolve=True)
    return _validated(schema, {**cast(dict, defaults), **stored})


def _overridden_layers(overrides: list[str]) -> dict[str, Any]:
    try:
        return cast(dict, OmegaConf.to_container(compose("torchrl_layers", overrides), resolve=True))
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        if len(overrides) > 1:
            for override in overrides:  # so that the message names only the one at fault
                _overridden_layers([override])
        given = " ".join(override.lstrip("+") for override in overrides)
        if isinstance(error, OverrideParseException) or "Ambiguous value" in str(error):
            advice = "Write a list as [32,32], and put text with special characters in quotes"
            raise ConfigError(f"Cannot read {given}. {advice}.") from None
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise ConfigError(f"Cannot apply {given}: {reason}") from None


def _validated(schema: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return schema(**values)
    except pydantic.ValidationError as error:
        raise ConfigError(" ".join(map(_described, error.errors()))) from None


def _described(problem: Any) -> str:
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        return reason
    if problem["type"] == "literal_error":
        reason += f".{suggestion(problem['input'], re.findall(_QUOTED, reason))}"
    ending = "" if reason.endswith((".", "?")) else "."
    return f"{'.'.join(map(str, problem['loc']))}={problem['input']!r} is not valid: {reason}{ending}"
