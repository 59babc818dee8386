"""The report of a conversion: a sample of its pages, each beside its text."""

import msgspec
from msgspec.structs import replace
from PIL import Image

from vlm.batch.report import Report
from vlm.batch.rows import Entry, Record
from vlm.convert import pages
from vlm.convert.binder import SAMPLED, Page
from vlm.convert.markup.blocks import joined


class PageReport(Report):
    """A job's report, with one wide row for each page."""

    title, side = "Converted pages", 1000
    style = """
        main { grid-template-columns: 1fr }
        figure { display: grid; grid-template-columns: 1fr 1fr; gap: 1.5rem; align-items: start }
        img { height: auto } figcaption p { font: 13px/1.45 ui-monospace, monospace }
    """

    def add_page(self, entry: Entry, record: Record) -> None:
        """Offers a stored page to the sample, or to the list of failures."""
        page = msgspec.convert(record, Page)
        title = f"{entry.source[:400]}, page {page.page}" + f" ({SAMPLED})" * bool(page.sampled)
        shown = {"source": title, "text": joined(page.blocks), "error": page.error}
        self.add(
            replace(entry, source=f"{entry.source}\0{page.page:09}"), shown
        )  # it sorts by this

    def still(self, entry: Entry) -> Image.Image:
        """Returns the page as the model was given it."""
        return pages.draw(entry).copy()
