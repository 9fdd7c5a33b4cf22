"""A MkDocs hook that makes a site of pages that are written to be read in the repository.

It adds the README and the changelog, and a page for each source file or folder that a page links to.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TOP_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
# Code is matched too, so that nothing in it is taken for a link.
CODE_OR_LINK = re.compile(r"(?s:```.*?```)|`[^`]*`|\]\((?![a-z]+:|#)(?P<target>[^)#]+)")
# In the repository, a comment hides the request for a docstring.
HIDDEN_DOCSTRING = re.compile(r"^<!-- (::: \S+) -->$", re.MULTILINE)


def place_on_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return TOP_PAGES.get(path) or posixpath.join("source", f"{path.relative_to(ROOT)}.md")


def source_page(path: Path) -> str:
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        return title + "".join(f"- `{each.name}`\n" for each in sorted(path.glob("[!_.]*")))
    return f"{title}````{path.suffix.lstrip('.')}\n{path.read_text()}````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked: set[Path] = set()

    def adapted(page: Path) -> str:
        def relink(match: re.Match[str]) -> str:
            if match["target"] is None:
                return match[0]
            linked.add(target := (page.parent / match["target"]).resolve())
            return f"]({place_on_site(target)}"

        return HIDDEN_DOCSTRING.sub(r"\1", CODE_OR_LINK.sub(relink, page.read_text()))

    for file in files.documentation_pages():
        file.content_string = adapted(DOCS / file.src_uri)
    for page, place in TOP_PAGES.items():
        files.append(File.generated(config, place, content=adapted(page)))
    for path in sorted(linked - TOP_PAGES.keys()):
        # A target that does not exist gets no page, so MkDocs reports the link.
        if path.exists() and not path.is_relative_to(DOCS):
            place, content = place_on_site(path), source_page(path)
            files.append(File.generated(config, place, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files
