import pickle
from pathlib import Path

import minidl


def test_a_module_and_a_tensor_that_release_0_1_pickled_still_train():
    """The file holds `Sequential(Linear(2, 1), ReLU())` with weights 2 and 3 and bias 1, and the input [4, 5]."""
    model, x = pickle.loads(Path(__file__).with_name("release_0_1.pickle").read_bytes())
    assert (type(x), type(model[0].weight)) == (minidl.Tensor, minidl.nn.Parameter)
    output = model(x)
    output.backward()
    assert (output.item(), model[0].weight.grad.tolist()) == (24, [[4, 5]])
