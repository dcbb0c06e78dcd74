"""Read and edit a README.md, leaving every byte that is not ours as it is."""

import html
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from hfx.common.errors import HfxError
from hfx.format.names import CARD

# The block that `huggingface_hub` takes for the metadata.
_HEADER = re.compile(r"\A(\s*---(?:\r\n|\r|\n))(.*?)((?:\r\n|\r|\n)---[ \t]*(?:\r\n|\n|\Z))", re.S)
_ABOUT = re.compile(r"<!-- hfx:about -->.*?<!-- /hfx:about -->\n?", re.S)
# These describe a folder's files, and mean nothing in another.
_OWN_KEYS = ("configs", "dataset_info", "hfx")
# YAML 1.2 reads more as numbers than PyYAML does, such as 08, 1e3 and 0o7.
_NUMBER = re.compile(r"[-+]?(0o[0-7]+|(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?)$")
_BOM = "\ufeff"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Dumper(yaml.SafeDumper):
    """Writes no anchors, which would tie hfx's keys to the user's."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-+.0123456789"))


class Card:
    """A README.md, as YAML and prose."""

    def __init__(self, raw: bytes | None, where: str) -> None:
        self.raw = raw
        try:
            text = (raw or b"").decode("utf-8").removeprefix(_BOM)
            match = _HEADER.match(text)
            self._header = match[2] if match else ""
            self._prose = text[match.end() :] if match else text
            self._newline = "\r\n" if "\r\n" in text else "\n"
            data = yaml.load(self._header, _Loader) or {}
        except UnicodeDecodeError as error:
            raise HfxError(
                f"{where} is not UTF-8, so load_dataset cannot read it. Save it as UTF-8."
            ) from error
        except (yaml.YAMLError, ValueError) as error:
            raise HfxError(
                f"The YAML at the top of {where} is invalid. Fix it. ({error})"
            ) from error
        if not isinstance(data, dict):
            raise HfxError(f"The YAML at the top of {where} is not a mapping. Fix it.")
        self.data: dict[str, Any] = data

    def inheriting(self, other: "Card | None") -> "Card":
        """With the other's keys where it lacks them, and the other's prose if it has none."""
        if other is None:
            return self
        keys = {k: v for k, v in other.data.items() if k not in (*self.data, *_OWN_KEYS)}
        takes_prose = other._prose.strip() and not self._prose.strip()
        if not (keys or takes_prose):
            return self
        card = Card(self.edited(keys), CARD)
        card._prose = other._prose if takes_prose else self._prose
        return card

    def edited(self, values: Mapping[str, Any], about: Mapping[str, str] | None = None) -> bytes:
        """The card with these top-level keys set, or removed where the value is None."""
        wanted = {key: given for key, given in {**self.data, **values}.items() if key not in values}
        wanted |= {key: given for key, given in values.items() if given is not None}
        header = self._spliced(values)
        with suppress(yaml.YAMLError):
            if yaml.load(header, _Loader) == wanted:
                return self._assembled(header, about)
        # Flow style and anchors do not survive splicing. Comments are the price.
        return self._assembled(self._dump(wanted), about)

    def _spliced(self, values: Mapping[str, Any]) -> str:
        lines = f"{self._header}{self._newline}".splitlines(keepends=True) if self._header else []
        root = yaml.compose(self._header, _Loader)
        keys = [key for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
        todo, end = dict(values), len(lines)
        for key in reversed(keys):
            start = key.start_mark.line
            if key.value in todo:
                while end > start and lines[end - 1].strip()[:1] in ("", "#"):
                    end -= 1  # A comment here belongs to the next key.
                given = todo.pop(key.value)
                lines[start:end] = [] if given is None else [self._dump({key.value: given})]
            end = start
        added = {key: given for key, given in todo.items() if given is not None}
        return "".join(lines) + (self._dump(added) if added else "")

    def _dump(self, data: Mapping[str, Any]) -> str:
        # Sorted keys break fixed-length lists, and unescaped text alters some labels.
        newline = self._newline
        return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=1 << 30, line_break=newline)

    def _assembled(self, header: str, about: Mapping[str, str] | None) -> bytes:
        prose = self._prose
        if about and (not prose.strip() or _ABOUT.search(prose)):
            section = _about_section(about)
            prose = _ABOUT.sub(lambda _: section, prose, count=1) if prose.strip() else section
        return f"---{self._newline}{header}---{self._newline}{prose}".encode(errors="replace")


def _about_section(about: Mapping[str, str]) -> str:
    text = {key: html.escape(given.strip(), quote=False) for key, given in about.items()}
    blocks = [text.get("description", "")]
    blocks += [f"**{key.title()}:** {text[key]}" for key in ("homepage", "license") if key in text]
    if citation := about.get("citation", "").strip().replace("hfx:about", "hfx about"):
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", citation)))
        blocks.append(f"## Citation\n\n{fence}\n{citation}\n{fence}")
    return "\n\n".join(["<!-- hfx:about -->", *filter(None, blocks), "<!-- /hfx:about -->\n"])
