"""An atheris target: any text parses and prints back to the same node, or is refused cleanly."""

import sys

import atheris

with atheris.instrument_imports(include=["dimwise"]):
    import dimwise as dw
    from dimwise.text.function_table import VOCABULARY

WORDS = [f"{name}(" for name in VOCABULARY]
WORDS += [" and ", " or ", " not ", " if ", " else ", "True", "oo", "//", "**", "<=", "==", "0.5"]


def read(data):
    text = "".join(chr(byte) if byte < 128 else WORDS[byte % len(WORDS)] for byte in data)
    try:
        e = dw.parse(text)
        printed = str(e)
    except dw.DimwiseError:
        return
    assert dw.parse(printed) is e, (text, printed)


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=64", "-timeout=20"], read)
    atheris.Fuzz()
