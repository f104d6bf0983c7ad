"""MkDocs hooks that lay out the site, and a Griffe extension that reads the public names."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files, set_exclusions

import gpupca

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", "benchmarks/README.md", "docs/*.md", "docs/*.png"]
LISTINGS = ["LICENSE", "examples/*.py"]


class Listing(File):
    """A plain file, shown as a page with one code block."""

    def is_documentation_page(self):
        return True

    @property
    def content_string(self):
        language = "python" if self.src_uri.endswith(".py") else "text"
        return f"# {self.src_uri}\n\n````{language}\n{super().content_string}````\n"


def on_files(files, config):
    """Give each page its path in the repository, so that relative links work in both places."""
    site = Files([file for file in files if file.src_dir != config.docs_dir])  # the theme's
    for kind, patterns in [(File, PAGES), (Listing, LISTINGS)]:
        for path in (path for pattern in patterns for path in sorted(ROOT.glob(pattern))):
            name = path.relative_to(ROOT).as_posix()
            site.append(kind(name, str(ROOT), config.site_dir, config.use_directory_urls))
    set_exclusions(site, config)
    return site


def on_page_markdown(markdown, **_):
    """Drop the mark of blocks that tests/manual skips, which would break their fences."""
    return markdown.replace("```python notest", "```python")


class PublicApi(griffe.Extension):
    """Adds what static analysis misses. Nothing but the top-level package is imported."""

    def on_package(self, *, pkg, **_):
        """Resolve the names that `gpupca` loads on first use."""
        pkg.exports = list(gpupca.__all__)
        for name, module in gpupca._MODULES.items():
            pkg.set_member(name, griffe.Alias(name, f"gpupca.{module}.{name}"))

    def on_function_instance(self, *, func, **_):
        """Show a `@fitted` method as the attribute that it is."""
        if any(each.callable_path.endswith(".fitted") for each in func.decorators):
            attribute = griffe.Attribute(func.name, lineno=func.lineno, docstring=func.docstring)
            attribute.labels.add("property")
            func.parent.set_member(func.name, attribute)

    def on_instance(self, *, obj, **_):
        """Give a bare doctest its section, since Markdown takes `>>>` for a quotation."""
        if obj.docstring and "Examples\n---" not in (text := obj.docstring.value):
            obj.docstring.value = re.sub("\n>>> ", "\nExamples\n--------\n>>> ", text, count=1)
