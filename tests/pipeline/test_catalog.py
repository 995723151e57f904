from pathlib import Path

import numpy as np
import pytest

from icf import Catalog

FORMAT_2 = Path(__file__).parents[1] / "stored" / "catalog-2.safetensors"


def test_format_2_loads_with_its_covariates():
    catalog = Catalog.load(FORMAT_2)
    assert (catalog.names, catalog.groups.tolist()) == (["s0", "s1"], ["north", "south"])
    np.testing.assert_array_equal(catalog.panel[1], np.arange(10) + 5)
    covariates = catalog.panel.covariates
    assert {name: column.kind for name, column in covariates.columns.items()} == {"promo": "known", "size": "static"}
    assert covariates.columns["promo"].labels == ("no", "tv")
    assert covariates.days[0] == np.datetime64("2019-01-01").astype(int)


def test_a_corrupted_catalog_is_refused(tmp_path):
    Catalog.load(FORMAT_2).save(path := tmp_path / "catalog.safetensors")
    content = path.read_bytes()
    index = content.index(np.float64(14).tobytes())
    path.write_bytes(content[:index] + bytes(8) + content[index + 8 :])
    with pytest.raises(ValueError, match=r"Cannot read the catalog .*damaged"):
        Catalog.load(path)
