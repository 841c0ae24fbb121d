import pickle

import pytest

from fracax import study

PUBLIC_CLASSES = [name for name in study.__all__ if isinstance(getattr(study, name), type)]


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_public_class_is_pickled_under_public_module(name):
    public_class = getattr(study, name)
    pickled = pickle.dumps(public_class, protocol=0)
    assert pickled.startswith(f"cfracax.study\n{name}\n".encode())
    assert pickle.loads(pickled) is public_class
