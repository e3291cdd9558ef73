"""Rewriting a JSON Schema into one that llguidance enforces exactly.

Whatever the new schema accepts, the old one accepts. It may accept less: an object with declared
properties gets no others, and a schema without a type gets the type that its keywords speak of.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from llamaloom.errors import GrammarError
from llamaloom.grammar.limits import MAX_DEPENDENCIES, MAX_OPTIONAL, MAX_PATTERNS, MAX_REFERENCES
from llamaloom.grammar.schema import keyword_checks
from llamaloom.grammar.schema.document import Document, Schema, below, refuse
from llamaloom.grammar.schema.one_of import declared_names, exclusions
from llamaloom.grammar.schema.recursion import DEFINITION, first_infinite

_IMPLIED_TYPES = {
    "object": {"properties", "patternProperties", "additionalProperties", "required"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_CONSTRAINING = {"const", "enum", "minProperties", "maxProperties", "propertyNames"}.union(
    *_IMPLIED_TYPES.values()
)
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")


class Rewriter:
    """Rewrites one document."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[tuple[str, bool, str | None], str] = {}
        self._waiting: deque[tuple[str, Any, str, bool, str | None]] = deque()
        self.parts: list[tuple[str, Schema]] = []
        """Each subschema without its own subschemas, by path, for finding the place of a fault."""
        self.narrowed: list[tuple[str, int, Schema]] = []
        """The branches of a `oneOf` that were kept from the others, by its path and their index."""
        self.mixes_names = False
        """Whether an object may have both declared properties and others."""

    def run(self) -> Schema:
        """The new schema. Raises `GrammarError` for what cannot be enforced."""
        if keyword_checks.fits_nothing(self._document.root):
            raise GrammarError("The schema is false, so no output can fit it.")
        root = self._node(self._document.root, "#", True)
        definitions = {}
        while self._waiting:
            name, node, path, narrow, tag = self._waiting.popleft()
            definitions[name] = self._node(node, path, narrow, tag)
        self._check_recursion(definitions)
        schema = {} if root is True else root
        return {**schema, "$defs": definitions} if definitions else schema

    def _node(self, node: Any, path: str, narrow: bool, tag: str | None = None) -> Any:
        """Rewrite a subschema.

        `narrow` is false if another subschema describes the same value, which must then keep
        the freedom that the other may need. `tag` names a property that must be written.
        """
        if isinstance(node, bool):
            return node
        if keyword_checks.fits_nothing(node):
            return False
        if not isinstance(node, dict):
            raise GrammarError(
                f"The schema at {path} must be an object or a boolean, not {node!r:.60}."
            )
        keyword_checks.check(node, path)
        applied = sum(len(node[k]) if k == "allOf" else 1 for k in _APPLICATORS if k in node)
        dependencies = keyword_checks.dependencies(node)
        # A dependent schema is a second description of the value, whatever else the node has.
        applied += 2 * any(not isinstance(needs, list) for _, _, needs in dependencies)
        alone = narrow and applied + bool(_CONSTRAINING & node.keys()) <= 1
        own = self._own(node, path, alone, tag)
        if not applied and not dependencies:
            return own
        parts: list[Any] = []
        # The order of the parts is the order in which their properties are written.
        for keyword in node:
            if keyword == "properties":
                parts.append(own)
            elif keyword in _APPLICATORS:
                parts += self._applied(node, keyword, path, alone, tag)
        if own and "properties" not in node:
            parts.append(own)
        parts += self._dependent(node, path)
        if narrow and not alone and (names := declared_names(self._document, node, path)):
            parts.append({"properties": dict.fromkeys(names, True), "additionalProperties": False})
        if len(parts) == 2 and "$ref" in node and own.keys() == {"type"}:
            # llguidance cannot intersect a recursive reference, and the type is often redundant.
            target, _ = self._document.resolve(node["$ref"], path)
            if isinstance(target, dict) and target.get("type") == own["type"]:
                parts.remove(own)
        return parts[0] if len(parts) == 1 and isinstance(parts[0], dict) else {"allOf": parts}

    def _applied(
        self, node: Schema, keyword: str, path: str, narrow: bool, tag: str | None
    ) -> list[Any]:
        if keyword == "$ref":
            return [self._reference(node["$ref"], path, narrow, tag)]
        discriminator = node.get("discriminator")
        if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
            tag = discriminator["propertyName"]
        branches = [
            self._node(branch, below(path, keyword, index), narrow, tag)
            for index, branch in enumerate(node[keyword])
        ]
        if keyword == "oneOf":
            extra = exclusions(self._document, node, path, narrow=narrow, tag=tag)
            for index, more in extra.items():
                branches[index] = {"allOf": [branches[index], *more]}
                self.narrowed.append((path, index, branches[index]))
        return branches if keyword == "allOf" else [{"anyOf": branches}]

    def _dependent(self, node: Schema, path: str) -> list[Schema]:
        """For each dependency: either its property is absent, or what it calls for holds."""
        parts = []
        for keyword, name, needs in keyword_checks.dependencies(node):
            met: Schema = {"required": [name]}
            if isinstance(needs, list):
                met["required"] = list(dict.fromkeys([name, *needs]))
            else:
                met = {"allOf": [met, self._node(needs, below(path, keyword, name), False)]}
            certain = name in node.get("required", ())
            parts.append(met if certain else {"anyOf": [{"properties": {name: False}}, met]})
            if sum("anyOf" in part for part in parts) > MAX_DEPENDENCIES:
                limit = f"at most {MAX_DEPENDENCIES} optional properties of an object may have any."
                refuse(keyword, path, f"{limit} Require some, or group them in objects.")
        return parts

    def _reference(self, reference: Any, path: str, narrow: bool, tag: str | None) -> Any:
        target, target_path = self._document.resolve(reference, path)
        if isinstance(target, bool):
            return target
        key = (target_path, narrow, tag)
        if key not in self._names:
            if len(self._names) == MAX_REFERENCES:
                refuse("$ref", path, f"a schema may refer to at most {MAX_REFERENCES:,} parts.")
            self._names[key] = f"d{len(self._names)}"
            self._waiting.append((self._names[key], target, *key))
        return {"$ref": DEFINITION + self._names[key]}

    def _own(self, node: Schema, path: str, narrow: bool, tag: str | None) -> Schema:
        out = keyword_checks.simple_keywords(node, path)
        narrow = narrow and not {"const", "enum"} & node.keys()
        if narrow and "type" not in node:
            implied = [name for name, signs in _IMPLIED_TYPES.items() if signs & node.keys()]
            if implied:
                out["type"] = implied
        part = dict(out)
        if "array" in keyword_checks.types_of(node):
            out |= self._array(node, path, narrow)
        if "object" in keyword_checks.types_of(node):
            out |= self._object(node, path, narrow, tag)
        for keyword in ("properties", "patternProperties"):
            if keyword in out:
                part[keyword] = dict.fromkeys(out[keyword], True)
        if "required" in out:
            part["required"] = out["required"]
        if out.get("additionalProperties") is False:
            part["additionalProperties"] = False
        self.parts.append((path, part))
        return out

    def _array(self, node: Schema, path: str, narrow: bool) -> Schema:
        before_2020 = isinstance(node.get("items"), list)
        first, rest = ("items", "additionalItems") if before_2020 else ("prefixItems", "items")
        out: Schema = {}
        if first in node:
            out["prefixItems"] = [
                self._node(item, below(path, first, index), narrow)
                for index, item in enumerate(node[first])
            ]
        if rest in node:
            out["items"] = self._node(node[rest], below(path, rest), narrow)
        return out

    def _object(self, node: Schema, path: str, narrow: bool, tag: str | None) -> Schema:
        properties = {
            name: self._node(value, below(path, "properties", name), narrow)
            for name, value in node.get("properties", {}).items()
        }
        patterns = {
            keyword_checks.portable_pattern(pattern, "patternProperties", path): self._node(
                value, below(path, "patternProperties", pattern), narrow
            )
            for pattern, value in node.get("patternProperties", {}).items()
        }
        if len(patterns) > MAX_PATTERNS:
            limit = f"there are {len(patterns):,}, and the limit is {MAX_PATTERNS}."
            refuse("patternProperties", path, f"{limit} Join some with |.")
        tags = [tag] if tag is not None and tag in properties else []
        required: list[str] = list(dict.fromkeys([*node.get("required", ()), *tags]))
        others = self._node(
            node.get("additionalProperties", True), below(path, "additionalProperties"), narrow
        )
        if node.get("propertyNames", True) not in (True, {}, {"type": "string"}):
            if properties or patterns or required:
                refuse("propertyNames", path, "it cannot be combined with declared properties.")
            names, pattern = self._property_names(node["propertyNames"], path)
            properties = dict.fromkeys(names, others)
            patterns = {} if pattern is None else {pattern: others}
            others = False
        elif narrow and "additionalProperties" not in node and _can_close(node, required):
            needed = keyword_checks.needed_names(node)
            properties |= {name: True for name in needed if name not in properties}
            others = False
        if (optional := len(properties.keys() - set(required))) > MAX_OPTIONAL:
            refuse(
                "properties",
                path,
                f"{optional:,} are optional, and the limit is {MAX_OPTIONAL:,}. "
                "Require some, or group them in objects.",
            )
        if node.get("minProperties", 0) > len(required) + 1:
            refuse(
                "minProperties", path, "a grammar cannot keep names apart. List them in required."
            )
        self.mixes_names |= others is not False and bool(properties or patterns or required)
        out = {"properties": properties, "patternProperties": patterns, "required": required}
        kept: Schema = {keyword: value for keyword, value in out.items() if value}
        return kept if others is True else kept | {"additionalProperties": others}

    def _property_names(self, names: Any, path: str) -> tuple[list[str], str | None]:
        """The names that `propertyNames` lists, or the pattern that it amounts to."""
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names, _ = self._document.resolve(names["$ref"], path)
        advice = "it must be just an enum, a pattern or a range of lengths."
        if not isinstance(names, dict) or names.keys() & set(_APPLICATORS):
            refuse("propertyNames", path, advice)
        keyword_checks.check(names, below(path, "propertyNames"))
        found = keyword_checks.simple_keywords(names, below(path, "propertyNames"))
        if "string" in keyword_checks.types_of(found):
            found.pop("type", None)
        if found.keys() in ({"enum"}, {"const"}):
            listed = found.get("enum", [found.get("const")])
            return [name for name in listed if isinstance(name, str)], None
        if found.keys() == {"pattern"}:
            return [], found["pattern"]
        if not found.keys() <= {"minLength", "maxLength"}:
            refuse("propertyNames", path, advice)
        return [], f"^(?s:.{{{found.get('minLength', 0)},{found.get('maxLength', '')}}})$"

    def _check_recursion(self, definitions: Schema) -> None:
        if endless := first_infinite(definitions):
            path = next(key[0] for key, name in self._names.items() if name == endless)
            refuse("$ref", path, "every value must hold another. Make one step optional.")


def _can_close(node: Schema, required: list[str]) -> bool:
    declared = node.get("properties", {})
    if "patternProperties" in node:
        return all(name in declared for name in required)
    return "properties" in node and node.get("minProperties", 0) <= len({*declared, *required})
