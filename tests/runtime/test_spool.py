import weakref

import pytest
import torch

from seawall.runtime import spool


@pytest.mark.parametrize("in_memory", [10**6, 20])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(), (3, 2), (2, 0)])
def test_parts_are_joined_as_cat_joins_them(shape, dtype, in_memory, monkeypatch, tmp_path):
    monkeypatch.setenv("SEAWALL_CACHE", str(tmp_path))
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", in_memory)
    whole = torch.randint(3, (60, *shape), generator=torch.Generator().manual_seed(0)).to(dtype)[::2]
    torch.testing.assert_close(spool.joined(whole.split([0, 1, 20, 0, 9])), whole, rtol=0, atol=0)


def test_no_part_is_kept():
    """Each would pin the freed memory around it, which on large images adds an image's size for each block."""
    kept, part = spool.Spool(), torch.ones(2)
    kept.append(part)
    reference = weakref.ref(part)
    del part
    assert reference() is None
    assert kept.finish().tolist() == [1, 1]
