import pickle

import pytest

from torchrl.data.utils import CloudpickleWrapper


def test_a_wrapped_closure_survives_pickling():
    offset = 10
    wrapped = CloudpickleWrapper(lambda x, scale: x * scale + offset, scale=2)
    assert pickle.loads(pickle.dumps(wrapped))(3) == 16
    with pytest.raises(TypeError, match="needs a callable"):
        CloudpickleWrapper(3)
