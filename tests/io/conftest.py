import re
import shlex

import pandas as pd
import pytest

from icf.io.options import TableOptions
from icf.io.readers import read_file
from icf.io.table import read_table


@pytest.fixture(params=["file", "frame"])
def read(request, tmp_path):
    """Read CSV text as the command line does, and as a frame from `pd.read_csv`."""

    def read_text(text, delimiter=",", **options):
        path = tmp_path / "table.csv"
        path.write_text(text if isinstance(text, str) else text.to_csv(index=False, sep=delimiter), encoding="utf-8")
        frame = read_file(path) if request.param == "file" else pd.read_csv(path, sep=delimiter)
        return read_table(frame, TableOptions(**options))

    return read_text


@pytest.fixture
def read_with_advice(read):
    """Expect an error, then read the table again with the first options that it suggests."""

    def retry(text, cause, **options):
        with pytest.raises(ValueError, match=cause) as error:
            read(text, **options)
        words = shlex.split(re.search(r"(?:--[a-z-]+ [\w,]+ ?)+", str(error.value))[0])
        advice = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
        advice |= {name: value.split(",") for name, value in advice.items() if name.endswith("column")}
        return read(text, **options | advice)

    return retry
