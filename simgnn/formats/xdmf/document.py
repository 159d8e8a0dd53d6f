"""The XML tree of an XDMF file, with its includes and references resolved from local files only."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from simgnn.config import DataSettings
from simgnn.errors import InputError
from simgnn.formats.vtk.index import find_hdf5_references, parse_xml, resolve_reference

MAX_DEPTH = 32  # of nested elements, includes and references; reached only by a cycle
_URL = re.compile(r"[a-z][a-z\d+.-]+://", re.IGNORECASE)
_XPATH_TOKEN = re.compile(r"""//?[\w*]+|\[(?:[^\]'"]|'[^']*'|"[^"]*")*\]""")
_ATTRIBUTE_TEST = re.compile(r"""\[\s*@(\w+)\s*=\s*(['"])(.*?)\2\s*\]""")
_TAG_TEST = re.compile(r"\[\s*self::\w+(\s+or\s+self::\w+)*\s*\]")

type _Matches = list[list[Element]]  # grouped by parent, since XPath counts among siblings


def get_keyword(element: Element, *names: str, default: str = "") -> str:
    """Return the first of the attributes `names` in lowercase. XDMF's keywords ignore case."""
    return next((element.attrib[k] for k in names if k in element.attrib), default).strip().lower()


class XdmfDocument:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[Element, Path] = {}  # the file that contains each element
        self._roots: dict[Path, Element] = {}
        self._matches: dict[tuple[Element, tuple[str, ...]], _Matches] = {}
        self._indices: dict[tuple, dict[str | None, _Matches]] = {}
        self.root = self._load_root(path)

    def get_children(self, element: Element, tag: str) -> list[Element]:
        """Return the children named `tag`, with includes and references replaced."""
        children = (found for child in element for found in self._expand_element(child, 0))
        return [child for child in children if child.tag == tag]

    def locate_heavy_data(self, item: Element) -> tuple[Path, str]:
        """Return the file of an HDF5 or binary DataItem, and its dataset's name if it has one."""
        name, dataset = (item.text or "").strip(), ""
        if get_keyword(item, "Format") != "binary":
            separator = name.rfind(":/") if ":/" in name[2:] else name.rfind(":")
            name, dataset = name[:separator], name[separator + 1 :]
        return self._resolve_file(item, name), dataset.strip()

    def iterate_files(self) -> Iterator[Path]:
        """Yield the included XML files and the heavy data files, with repetitions."""
        elements = list(self.files)
        for element in elements:  # grows during the loop
            if _is_include(element) and element.get("href"):
                file = self._resolve_file(element, element.attrib["href"])
                yield file
                is_xml = element.get("parse") != "text" and file.is_file()
                if is_xml and file.resolve() not in self._roots:
                    elements += self._load_root(file).iter()
            elif get_keyword(element, "Format") in ("hdf", "binary") and (
                (element.text or "").strip() and "Reference" not in element.attrib
            ):
                yield self.locate_heavy_data(element)[0]

    def read_text(self, item: Element) -> str:
        """Return the text of `item`, including the text files that it includes."""
        texts = [item.text or ""]
        for child in item:
            if _is_include(child) and child.get("parse") == "text":
                file = self._resolve_file(child, child.get("href", ""))
                if not file.is_file():
                    raise InputError(f"{file} does not exist.")
                texts.append(file.read_text("utf-8", errors="replace"))
        return " ".join(texts)

    def _resolve_file(self, element: Element, name: str) -> Path:
        if _URL.match(name.strip()):
            raise InputError(f"{self.path} refers to the URL {name}. Only local files are read.")
        return resolve_reference(self.files[element], name)

    def _load_root(self, path: Path) -> Element:
        """Return the parent of the root element of `path`, which is where an XPath starts."""
        key = path.resolve()
        if key not in self._roots:
            self._roots[key] = root = Element("document")
            root.append(parse_xml(path))
            self.files |= dict.fromkeys(root.iter(), path)
        return self._roots[key]

    def _expand_element(self, element: Element, depth: int) -> Iterator[Element]:
        if depth > MAX_DEPTH:
            raise InputError(f"{self.path} has a cycle of includes or references.")
        file = self.files[element]
        if _is_include(element):
            if element.get("parse") == "text":
                return
            if element.get("href"):
                file = self._resolve_file(element, element.attrib["href"])
            xpath = element.get("xpointer", "/*").strip()
            if match := re.fullmatch(r"element\(((?:/\d+)+)\)", xpath):
                xpath = re.sub(r"\d+", r"*[\g<0>]", match[1])
            elif match := re.fullmatch(r"xpointer\((.*)\)", xpath, re.DOTALL):
                xpath = match[1]
            targets = self._evaluate_xpath(file, xpath)
        elif "Reference" in element.attrib:
            is_in_text = get_keyword(element, "Reference") == "xml"
            xpath = element.text or "" if is_in_text else element.attrib["Reference"]
            targets = self._evaluate_xpath(file, xpath)[:1]
        else:
            yield element
            return
        for target in targets:
            yield from self._expand_element(target, depth + 1)

    def _evaluate_xpath(self, file: Path, xpath: str) -> list[Element]:
        """Evaluate an absolute `xpath`, caching each prefix so that the total cost is linear.

        ElementTree's XPath lacks `self::`, and is linear in the document for each query.
        """
        tokens = tuple(_XPATH_TOKEN.findall(xpath))
        if "".join(tokens) != xpath.strip() or not 0 < len(tokens) <= MAX_DEPTH:
            raise InputError(f"{self.path} has the unsupported XPath '{xpath.strip()}'.")
        root = self.root if file is self.path else self._load_root(file)
        matches = [[root]]
        for count in range(1, len(tokens) + 1):
            key = root, tokens[:count]
            if key not in self._matches:
                self._matches[key] = self._apply_token(matches, root, tokens[:count])
            matches = self._matches[key]
        if not any(matches):
            raise InputError(f"In {self.path}, the XPath '{xpath.strip()}' matches nothing.")
        return [element for group in matches for element in group]

    def _apply_token(self, matches: _Matches, root: Element, tokens: tuple[str, ...]) -> _Matches:
        token = tokens[-1]
        if token.startswith("/"):
            parents = [element for group in matches for element in group]
            if token.startswith("//"):
                parents = list(dict.fromkeys(e for parent in parents for e in parent.iter()))
            groups = ([e for e in parent if token.strip("/") in ("*", e.tag)] for parent in parents)
            return [group for group in groups if group]
        if re.fullmatch(r"\[\s*\d{1,9}\s*\]", token):
            position = int(token[1:-1])
            return [[group[position - 1]] for group in matches if 0 < position <= len(group)]
        if _TAG_TEST.fullmatch(token):
            tags = re.findall(r"self::(\w+)", token)
            return [[element for element in group if element.tag in tags] for group in matches]
        if test := _ATTRIBUTE_TEST.fullmatch(token):
            key = root, tokens[:-1], test[1]
            if key not in self._indices:
                self._indices[key] = defaultdict(list)
                for group in matches:
                    by_value = defaultdict(list)
                    for element in group:
                        by_value[element.get(test[1])].append(element)
                    for value, elements in by_value.items():
                        self._indices[key][value].append(elements)
            return self._indices[key][test[3]]
        raise InputError(f"{self.path} has the unsupported XPath predicate {token}.")


def _is_include(element: Element) -> bool:
    """Writers spell XInclude's namespace in several ways, so only the local name is compared."""
    return element.tag.rpartition("}")[2] == "include"


def find_references(path: Path, settings: DataSettings | None = None) -> list[Path]:
    """Return the heavy data and the included files of the XDMF file `path`."""
    files = list(dict.fromkeys(XdmfDocument(path).iterate_files()))
    return [*files, *(other for f in files if f.is_file() for other in find_hdf5_references(f))]
