"""The apostrophe that keeps a spreadsheet from running text as a formula."""

import pyarrow as pa
import pyarrow.compute as pc

# Text that only looks escaped is escaped too, so that taking one apostrophe off always gives the text back.
_FORMULA = r"('*(?:\s*[-=+@]|[\t\r]\s*\S))"


def escape_formulas(texts: pa.Array) -> tuple[pa.Array, int]:
    """Also how many texts got an apostrophe."""
    count = pc.match_substring_regex(texts, f"^{_FORMULA}").true_count
    return pc.replace_substring_regex(texts, f"^{_FORMULA}", r"'\1") if count else texts, count


def unescape_formulas(texts: pa.Array) -> pa.Array:
    if not pc.starts_with(texts, "'").true_count:
        return texts
    return pc.replace_substring_regex(texts, f"^'{_FORMULA}", r"\1")
