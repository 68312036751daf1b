"""Secrets in a spec: values taken from the environment, and typed ones, which are masked.

`{from_env: NAME}` stays as it is in a spec, an id and a folder, and is `resolved` only where the
value is used. A typed value counts as a secret by its key, its place in a URL, or its form.
"""

import hashlib
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packtune.errors import BadInput

FROM_ENV = "from_env"
HIDDEN = "***"
MARK = re.compile(r"\*\*\*[0-9a-f]{6}")
"""Matches what is shown in place of a typed secret. Its digits tell two secrets apart."""
_SHORTEST, _DISTINCTIVE = 4, 8

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|(api|access|secret|private|licen[cs]e|auth|client|account"
    r"|credentials?|subscription|wandb)_?(key|token))$"
)
# An env may well have a `secret` word or a `goal_token`, so under these a secret must be long.
_DOUBTFUL_NAME = re.compile(r"(^|_)(secret|token|credentials?|auth|authorization|cookie)$")
# Switches, and a sequence model's special tokens.
_HARMLESS_NAME = re.compile(r"^_*(no|use)_|(^|_)(pad|eos|bos|cls|sep|mask|unk|start|end)_token$")
_NOT_A_VALUE = re.compile(
    r"(?i:true|false|none|null|auto)|--.*|\*\*\*.*"
    # A command's placeholder, a shell's variable, and a file that holds the secret.
    r"|.*\{[A-Za-z_][\w./:*?!-]*\}.*|\$[A-Z_][A-Z\d_]*|\$\(.*"
    r"|\S+\.(json|ya?ml|toml|txt|ini|cfg|env|pem|key)"
)
_FORMS = ("value", "grid", "choice")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,100})(?=(=|["']?:\ *(?=["'])|\ +)"""
    r"""(?:"([^"]+)"|'([^']+)'|([^\s"'&;]+)))"""
)
_SECRET_FORMS = re.compile(
    r"://[^/@:\s]*:([^/\s]+)@|://([^/@:\s]{16,})@|\b(?:Bearer|Basic) ([\w.~+/=-]{16,})"
    r"|(?<![\w-])((?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|wandb_v1_)[\w-]{20,}"
    r"|A[KS]IA[0-9A-Z]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]+)"
)

DataPath = tuple[str | int, ...]


def variable_of(value: Any) -> str | None:
    """The variable's name, if this value is `{from_env: NAME}`."""
    is_reference = isinstance(value, Mapping) and len(value) == 1
    return name if is_reference and isinstance(name := value.get(FROM_ENV), str) else None


def leaves(data: Any, path: DataPath = ()) -> Iterator[tuple[DataPath, Any]]:
    """Each single value within plain data, with its path. A `{from_env: NAME}` counts as one."""
    if isinstance(data, Mapping | list | tuple) and not variable_of(data):
        for key, child in _children(data):
            yield from leaves(child, (*path, key))
    else:
        yield path, data


def texts_in(data: Any) -> list[str]:
    return [value for _, value in leaves(data) if isinstance(value, str)]


def variables_in(data: Any) -> Iterator[tuple[DataPath, str]]:
    """Each `{from_env: NAME}` within plain data, as its path and the name."""
    return ((path, name) for path, value in leaves(data) if (name := variable_of(value)))


def resolved(data: Any) -> Any:
    """Plain data, with each `{from_env: NAME}` replaced by that variable's text."""

    def read(_: DataPath, value: Any) -> Any:
        name = variable_of(value)
        if name and name not in os.environ:
            raise BadInput(f"the environment variable {name} is not set, and from_env names it")
        return os.environ[name] if name else value

    return with_leaves(data, read)


def with_leaves(data: Any, change: Callable[[DataPath, Any], Any], path: DataPath = ()) -> Any:
    """A copy of plain data, in which `change(path, value)` replaces each single value."""
    if type(data) is dict and not variable_of(data):
        return {key: with_leaves(child, change, (*path, key)) for key, child in data.items()}
    if type(data) in (list, tuple):
        return type(data)(
            with_leaves(child, change, (*path, key)) for key, child in enumerate(data)
        )
    return change(path, data)


def _children(data: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(data, Mapping):
        return iter(data.items())
    return enumerate(data if isinstance(data, list | tuple) else ())


def _is_secret(name: str, value: str) -> bool:
    """Whether a value is a secret, judged by its key or option, such as `api_key`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    if _HARMLESS_NAME.search(words):
        return False
    if _SECRET_NAME.search(words):
        return len(value) >= _SHORTEST
    return bool(_DOUBTFUL_NAME.search(words)) and len(value) >= _DISTINCTIVE


def typed_secrets(data: Any, path: DataPath = (), name: str = "") -> Iterator[tuple[DataPath, str]]:
    """Each typed secret within plain data, as the path of the value that holds it, and its text.

    `name` joins the keys above `data`, or is the option before it.
    """
    if isinstance(data, str):
        found = [data] if _is_secret(name, data) else _secrets_in_text(data)
        is_long = (each for each in found if len(each) >= _SHORTEST)
        yield from ((path, each) for each in is_long if not _NOT_A_VALUE.fullmatch(each))
    elif type(data) is int and len(str(data)) >= _DISTINCTIVE and _is_secret(name, str(data)):
        yield path, str(data)
    elif not variable_of(data):
        option = None
        for key, child in _children(data):
            inner = f"{name}_{key}" if isinstance(key, str) and key not in _FORMS else name
            yield from typed_secrets(child, (*path, key), option or inner)
            is_argument = isinstance(key, int) and isinstance(child, str)
            option = child if is_argument and re.fullmatch(r"-[\w.-]+", child) else None


def _secrets_in_text(text: str) -> list[str]:
    """The secrets within a longer text: an argument, a line of shell, a URL or JSON."""
    name, _, value = text.partition("=")
    if re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value):
        return [value]
    assigned = (
        (key, "".join(values))
        for key, between, *values in _ASSIGNMENT.findall(text)
        if between.strip() or key.startswith("--")
    )
    found = [value for key, value in assigned if _is_secret(key, value)]
    return found + [secret for forms in _SECRET_FORMS.findall(text) for secret in forms if secret]


def mark_of(secret: str) -> str:
    return HIDDEN + hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()[:6]


@dataclass(frozen=True, repr=False)
class Mask:
    """Hides secrets in text and data: those `typed` in a spec, and the values of `variables`.

    A secret of under 8 characters is hidden only as a whole word, and one of under 4 not at all.
    """

    typed: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Any) -> "Mask":
        """The mask for the secrets within plain data, such as a written spec."""
        typed = dict.fromkeys(secret for _, secret in typed_secrets(data))
        return cls(tuple(typed), tuple(dict.fromkeys(name for _, name in variables_in(data))))

    def __bool__(self) -> bool:
        return bool(self.typed or self.variables)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the variables' values, which each process reads for itself."""
        return Mask, (self.typed, self.variables)

    @property
    def values(self) -> list[str]:
        values = (os.environ.get(name, "") for name in self.variables)
        return [*self.typed, *(each for each in values if len(each) >= _SHORTEST)]

    @property
    def long_values(self) -> list[str]:
        """The secrets that are long enough not to occur in other data by chance."""
        return [each for each in self.values if len(each) >= _DISTINCTIVE]

    @cached_property
    def _marks(self) -> dict[str, str]:
        """What replaces each secret, in each way that a program may print it."""
        return {
            form: mark_of(secret) if secret in self.typed else HIDDEN
            for secret in self.values
            for form in _printed_forms(secret)
        }

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        forms = (
            re.escape(form) if len(form) >= _DISTINCTIVE else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(self._marks, key=len, reverse=True)
        )
        return re.compile("|".join([MARK.pattern, *forms]))

    def text(self, text: str) -> str:
        if not self._marks:
            return text
        return self._pattern.sub(lambda found: self._marks.get(found[0], found[0]), text)

    def data(self, data: Any) -> Any:
        """Plain data with its values masked. Its keys stay.

        A short typed secret may also be a plain word, so it is hidden only under a secret's name.
        """
        if not self._marks:
            return data
        named = {path for path, _ in typed_secrets(data)}

        def masked(path: DataPath, value: Any) -> Any:
            if path in named:
                hidden = self.text(str(value))
                return value if hidden == str(value) else hidden
            return self._without_short_typed.text(value) if isinstance(value, str) else value

        return with_leaves(data, masked)

    @cached_property
    def _without_short_typed(self) -> "Mask":
        return Mask(tuple(each for each in self.typed if len(each) >= _DISTINCTIVE), self.variables)

    def stream(self) -> "MaskedStream":
        return MaskedStream(self, list(self._marks))


def _printed_forms(secret: str) -> set[str]:
    quoted = shlex.quote(secret)
    forms = {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], urllib.parse.unquote(secret)}
    forms.add(urllib.parse.quote(secret, safe="", errors="surrogateescape"))
    forms.add(secret if quoted == secret else quoted[1:-1])
    return {form for form in forms if len(form) >= _SHORTEST}


class MaskedStream:
    """Masks output that comes in chunks, by holding back an end that may begin a secret."""

    def __init__(self, mask: Mask, forms: list[str]) -> None:
        self._mask, self._forms, self._held = mask, list(map(os.fsencode, forms)), b""

    def feed(self, data: bytes) -> bytes:
        """Take the next chunk, and return what can be shown now. An empty one ends the stream."""
        if not self._forms:
            return data
        content = self._held + data
        cut = self._safe_end(content) if data else len(content)
        self._held = content[cut:]
        return os.fsencode(self._mask.text(os.fsdecode(content[:cut])))

    def _safe_end(self, content: bytes) -> int:
        """The last place at which no secret is cut in two, whatever comes next."""
        cut = len(content)
        while any(
            form.startswith(content[start : start + len(form)])
            for form in self._forms
            for start in range(max(cut - len(form) + 1, 0), cut)
        ):
            cut -= 1
        return cut
