"""The reply syntax of SmolVLM, and of the Docling models that share its architecture."""

from vlm.processors.syntax.types import PageSyntax, ReplySyntax, TablePrompts

# DocTags, Docling's markup for a page. Some tokens are only the start of a tag, as "<key_" is.
DOCTAGS = (
    "doctag|page_(break|header|footer)|title|section_header_level_[0-9]*|text|paragraph|caption"
    "|footnote|formula|code|smiles|picture|chart|references|group|(un)?ordered_list|list_item"
    "|form|checkbox_(un)?selected|key_value_region|(key|value|link|rec|loc)_[0-9]*"
    "|otsl|[felux]cel|ched|rhed|srow|nl"
)

SMOLVLM = ReplySyntax(
    content_tokens=f"</?({DOCTAGS})>?",
    pages=PageSyntax(
        "Convert this page to docling.",
        "doctags",
        sign="<doctag>",
        tables=TablePrompts(
            "Find all 'table' elements on the page.", "Convert table to OTSL.", 512, (3, 2, 4)
        ),
    ),
)
