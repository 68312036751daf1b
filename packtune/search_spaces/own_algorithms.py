"""A user's subclass of `packtune.PPO` or its like, as a spec's `algorithm`.

Such an algorithm has two classes of parameters. `with_code` extends the user's own class, for
whoever plans or trains it. `stand_in` is built from its `Declaration`, which is plain data, for
whoever only reads a sweep folder.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from packtune.errors import BadInput, short_repr
from packtune.hyperparameters import subclassing
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import PASSED_PREFIXES, Integer, Parameter, Role
from packtune.hyperparameters.registry import ALGORITHMS, built_in_name
from packtune.hyperparameters.values import OptionalNumber
from packtune.user_code import load_attribute, trying_user_code

_BASES: dict[str, type[AlgorithmParams]] = {
    each.algorithm: each
    for each in (subclassing.PPO, subclassing.DQN, subclassing.SAC, subclassing.TD3)
}
_TYPES: dict[str, Any] = {"float": OptionalNumber, "int": Integer | None, "other": Any}


class OwnParameter(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    role: Role
    type: Literal["float", "int", "other"]
    default: JsonValue
    doc: str


class Declaration(BaseModel):
    """All that a user's algorithm is, apart from its code. A sweep folder stores it.

    `base` is the built-in algorithm that it extends, and `defaults` are those that it changes of
    that one's. `parameters` are its own, and `losses` the methods that it overrides.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    base: Literal["PPO", "DQN", "SAC", "TD3"]
    parameters: dict[str, OwnParameter]
    defaults: dict[str, JsonValue]
    losses: list[str]


class OwnAlgorithm(AlgorithmParams):
    """What both classes of a user's algorithm share. Their `algorithm` is the spec's reference."""

    declaration: ClassVar[Declaration]
    prefix: ClassVar[str]
    """What an entry of `params` starts with that is for this algorithm alone, as `MyPPO.lr`."""
    has_code: ClassVar[bool]

    @classmethod
    def entries_among(cls, entries: Collection[str]) -> dict[str, str]:
        own = {n.removeprefix(cls.prefix): n for n in entries if n.startswith(cls.prefix)}
        return super().entries_among(entries) | own

    @property
    def variant(self) -> str:
        return super().variant.replace(self.algorithm, self.declaration.base)

    def id_values(self) -> dict[str, Any]:
        """The class's defaults are hashed too, since its author may edit them."""
        values = vars(self)
        own = {name: values[name] for name in self.declaration.parameters}
        return ALGORITHMS[self.declaration.base](values).id_values() | own

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels without its code: only the run's env knows where that lies on another node."""
        declaration = self.declaration.model_dump()
        return _unpickled, (self.algorithm, self.prefix, declaration, vars(self))

    def __copy__(self) -> Self:
        return self.replace()


def _unpickled(
    reference: str, prefix: str, declaration: Any, values: dict[str, Any]
) -> AlgorithmParams:
    return stand_in(reference, prefix, declaration)(values)


def is_reference(algorithm: Any) -> bool:
    """Whether a spec's `algorithm` names a class of the user's, such as `my.py:MyPPO`."""
    return isinstance(algorithm, str) and ":" in algorithm


def prefixes(algorithms: Iterable[str]) -> dict[str, str]:
    """The `OwnAlgorithm.prefix` of each reference among a spec's algorithms.

    It is the class's name. Where that is taken it is the whole reference, as in `my_py_PPO.`.
    """
    names = {each: re.split("[:.]", each)[-1] for each in filter(is_reference, algorithms)}
    counts = Counter([*ALGORITHMS, *(each[:-1] for each in PASSED_PREFIXES), *names.values()])
    return {
        reference: f"{name if counts[name] == 1 else re.sub('[:./]+', '_', reference)}."
        for reference, name in names.items()
    }


def with_code(
    reference: str, prefix: str, folder: Path, objects: Mapping[str, Any]
) -> type[OwnAlgorithm]:
    """Load a user's algorithm, which runs its file. Raises BadInput where it is faulty."""
    with trying_user_code():
        users = load_attribute(reference, folder, objects)
    if not set(_BASES.values()).intersection(getattr(users, "__mro__", ())):
        bases = ", ".join(f"packtune.{name}" for name in _BASES)
        raise BadInput(
            f"{reference} is no subclass of {bases}. For a whole training loop of your own, "
            "name a function under 'trainer:'"
        )
    return _extended(users, reference, prefix)


@functools.cache
def _extended(users: type[AlgorithmParams], reference: str, prefix: str) -> type[OwnAlgorithm]:
    declaration = _declaration_of(users)
    defaults = {name: each.default for name, each in declaration.parameters.items()}
    known = {"algorithm": reference, "prefix": prefix, "declaration": declaration, "has_code": True}
    return type(users.__name__, (OwnAlgorithm, users), known | defaults | declaration.defaults)


def _declaration_of(users: type[AlgorithmParams]) -> Declaration:
    base, parameters, defaults = _BASES[built_in_name(users)], {}, {}
    for name, parameter in users.declared.items():
        if built_in := base.declared.get(name):
            if parameter.doc != built_in.doc:
                raise BadInput(
                    f"{base.algorithm} has a parameter {name} already. Choose another name, or to "
                    f"change its default write: {name} = {short_repr(parameter.default)}"
                )
            if any(name in vars(each) for each in users.__mro__ if not issubclass(base, each)):
                defaults[name] = _default(name, parameter)
            continue
        _check_name(name, base)
        default = _default(name, parameter)
        is_list = isinstance(default, list | dict)
        if is_list and parameter.role == Role.NUMBER:
            raise BadInput(f"{name} is no single number: declare it with packtune.shape")
        is_float, is_int = parameter.is_float and not is_list, type(default) is int
        kind = "float" if is_float else "int" if is_int else "other"
        parameters[name] = vars(parameter) | {
            "type": kind,
            "default": default,
            "doc": str(parameter.doc),
        }
    losses = subclassing.own_losses(users)
    parts = {"base": base.algorithm, "parameters": parameters, "defaults": defaults}
    return Declaration.model_validate(parts | {"losses": losses})


def _check_name(name: str, base: type[AlgorithmParams]) -> None:
    if name.startswith("_") or not name.isidentifier():
        raise BadInput(f"a parameter's name must start with a letter; found {short_repr(name)}")
    if hasattr(base, name) or name in ("declaration", "prefix", "has_code"):
        raise BadInput(f"packtune.{base.algorithm} uses the name {name}; give yours another")


def _default(name: str, parameter: Parameter) -> Any:
    """A parameter's default as a spec would give it: of its type, and as plain data."""
    try:
        return json.loads(json.dumps(parameter.validated(parameter.default), allow_nan=False))
    except ValidationError as error:
        rule = error.errors()[0]["msg"].removeprefix("Value error, ")
        rule = rule.replace("Input should be", "expected")
    except (TypeError, ValueError):
        rule = "expected a number, text, a list or a mapping"
    raise BadInput(f"the default of {name}: {rule}; found {short_repr(parameter.default)}")


def stand_in(reference: str, prefix: str, declaration: Any) -> type[OwnAlgorithm]:
    """A class with a user's parameters and none of their code, from a stored `Declaration`."""
    try:
        return _stand_in(reference, prefix, json.dumps(declaration))
    except ValidationError:
        raise BadInput(f"the sweep does not say which parameters {reference} has") from None


@functools.cache
def _stand_in(reference: str, prefix: str, stored: str) -> type[OwnAlgorithm]:
    def absent(self: Any, batch: Any) -> Any:
        raise RuntimeError(f"the code of {reference} has not been loaded")

    declaration = Declaration.model_validate_json(stored)
    base = _BASES[declaration.base]
    body: dict[str, Any] = {n: absent for n in subclassing.LOSS_METHODS if n in declaration.losses}
    body |= {name: each for name, each in declaration.defaults.items() if name in base.declared}
    for name, each in declaration.parameters.items():
        _check_name(name, base)
        body[name] = Parameter(each.role, each.default, each.doc, annotation=_TYPES[each.type])
    body |= {"algorithm": reference, "prefix": prefix, "declaration": declaration}
    return type(prefix.removesuffix("."), (OwnAlgorithm, base), body | {"has_code": False})


def trainable(params: AlgorithmParams, folder: Path, objects: Mapping[str, Any]) -> AlgorithmParams:
    """These parameters with the code of their algorithm, which they lose when they are pickled."""
    if not isinstance(params, OwnAlgorithm) or params.has_code:
        return params
    return with_code(params.algorithm, params.prefix, folder, objects)(vars(params))
