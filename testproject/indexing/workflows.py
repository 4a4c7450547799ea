"""Index a folder of text files: plan, one branch for each file, reduce, publish."""

import json
import os
import re
from collections import Counter
from pathlib import Path

from queuety_celery import PermanentError, workflow

SUFFIXES = {".py", ".html", ".txt", ".md", ".rst", ".js", ".css", ".toml", ".yaml", ".yml", ".json"}
_WORD = re.compile(r"[^\W\d_]{4,}")


class PlanPages:
    def handle(self, state):
        root = Path(state["folder"])
        if not root.is_dir():
            raise PermanentError(f"{root} is not a folder")
        pages = []
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            paths = (Path(folder, name) for name in names)
            pages += [
                str(path.relative_to(root)) for path in paths if path.suffix.lower() in SUFFIXES and path.is_file()
            ]
        return {"pages": sorted(pages)}


class IndexPage:
    def handle_item(self, state, item, index):
        text = Path(state["folder"], item).read_text("utf-8-sig", errors="replace")
        words = Counter(_WORD.findall(text.lower()))
        return {"lines": len(text.splitlines()), "words": words.total(), "keywords": dict(words.most_common(5))}

    def config(self):
        return {"max_attempts": 3, "backoff": [0.1, 0.5]}


class Summarise:
    def reduce(self, state, for_each):
        pages = {result["item"]: result["output"] for result in for_each["results"]}
        keywords = Counter()
        for page in pages.values():
            keywords.update(page["keywords"])
        return {
            "summary": {
                "pages": len(pages),
                "lines": sum(page["lines"] for page in pages.values()),
                "words": sum(page["words"] for page in pages.values()),
                "longest": max(pages, key=lambda name: pages[name]["lines"], default=None),
                "keywords": [word for word, _ in keywords.most_common(5)],
            }
        }


def publish_index(state):
    index = {result["item"]: list(result["output"]["keywords"]) for result in state["page_results"]["results"]}
    Path(state["index_path"]).write_text(json.dumps(index, indent=1))
    return {"published": len(index)}


index_site = (
    workflow("index_site")
    .then(PlanPages)
    .for_each("pages", IndexPage, "page_results", reducer=Summarise, name="index_pages")
    .then(publish_index)
    .register()
)
