"""Recognising our reports and pictures by their content, in a folder that has no list of them."""

import re
from pathlib import Path

_TABLE = rb"\\begin\{table\*?\}\[!\w+\]\n\\centering\n\\caption.*\\sbox0\{\\begin\{tabular\}"
_PREAMBLE = re.escape(
    b"\\documentclass{article}\n\\usepackage[margin=2cm]{geometry}\n\\usepackage{booktabs,graphicx}\n"
    b"\\begin{document}\n"
)
_STARTS = {
    ".tex": rb"(%b)?%b|%% \\caption\{.*\\end\{tabular\}%%\n" % (_PREAMBLE, _TABLE),
    ".html": rb".*<title>feddg-bench report</title>",
    ".md": rb"[^\n]*\n\n\| [^\n]*\n\| :-- \| ",
    ".csv": rb"dataset,recipe,target,seed,(round,accuracy,model_sha256|round,client,weight|trial,trials),",
    ".png": rb"\x89PNG.*Software\x00Matplotlib.*Description\x00",
    ".pdf": rb"%PDF.*/Producer \(Matplotlib",
}
_WRITTEN_WITH = {".md": ".tex", ".pdf": ".png"}
"""These kinds look too much like anyone's, so a file of ours must lie beside them under the same name."""
_SHEET_GREY = (0xE4, 0xE4, 0xE4)


def looks_like_ours(file: Path) -> bool:
    if file.name.endswith("-contact-sheet.png"):
        return _is_contact_sheet(file)
    if file.suffix == ".csv" and not _starts_as_ours(file):
        plot = file.with_name(f"{file.stem.removesuffix('-plot')}.png")
        return _starts_as_ours(file.with_suffix(".tex")) or _starts_as_ours(plot)
    companion = file.with_suffix(_WRITTEN_WITH.get(file.suffix, file.suffix))
    return _starts_as_ours(file) and _starts_as_ours(companion)


def _starts_as_ours(file: Path) -> bool:
    return file.is_file() and bool(re.match(_STARTS[file.suffix], file.read_bytes(), re.DOTALL))


def _is_contact_sheet(file: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(file) as image:
            return image.getpixel((0, 0)) == _SHEET_GREY
    except OSError:
        return False
