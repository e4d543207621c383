"""Fails if a page of the built site links to a file or a heading that is not there."""

import html
import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit


def is_dead(link: str, page: Path) -> bool:
    url = urlsplit(html.unescape(link))
    if url.scheme or url.netloc:
        return False
    target = page.parent / unquote(url.path) if url.path else page
    return not target.exists() or bool(url.fragment and f'id="{url.fragment}"' not in target.read_text("utf-8"))


pages = sorted(Path("_docs").rglob("*.html"))
if not pages:
    sys.exit("_docs has no page")
dead = [
    f"{page}: dead link {link}"
    for page in pages
    for link in re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^"]*)"', page.read_text("utf-8"))
    if is_dead(link, page)
]
if dead:
    sys.exit("\n".join(dead))
