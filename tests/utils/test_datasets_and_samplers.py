from collections import Counter, namedtuple
from operator import attrgetter

import numpy as np
import pytest
import torch

import minidl
from minidl.utils import data

Pair = namedtuple("Pair", "left right")


def plain(value):
    if isinstance(value, minidl.Tensor | torch.Tensor):
        return str(value.dtype).split(".")[1], value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (type(value), [plain(item) for item in value]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("function", ["default_collate", "default_convert"])
def test_collation_matches_pytorch(backend, function):
    def samples(library):
        return [
            {
                "numbers": (at, at / 2, at == 1, np.float32(at)),
                "named": Pair(np.full((2, 3), at, np.uint8), library.full((2,), at)),
                "nested": [{"name": f"sample {at}"}],
            }
            for at in range(3)
        ]

    assert plain(getattr(data, function)(samples(minidl))) == plain(getattr(torch.utils.data, function)(samples(torch)))


@pytest.mark.parametrize(
    "batch, error, message",
    [
        ([np.zeros(2), np.zeros(3)], RuntimeError, "one shape"),
        ([[1], [1, 2]], RuntimeError, "one length"),
        ([None], TypeError, "NoneType"),
        ([np.array(["text"])], TypeError, "numeric arrays"),
    ],
)
def test_collation_says_what_it_cannot_stack(batch, error, message):
    with pytest.raises(error, match=message):
        data.default_collate(batch)


@pytest.mark.parametrize("lengths", [[7, 4], [0.5, 0.3, 0.2], [1.0], [0.34, 0.33, 0.33], [11, 0]])
def test_random_split_deals_every_sample_once_in_pytorchs_sizes(lengths):
    parts = data.random_split(range(11), lengths, minidl.Generator().manual_seed(1))
    assert [len(part) for part in parts] == [len(part) for part in torch.utils.data.random_split(range(11), lengths)]
    assert sorted(sample for part in parts for sample in part) == list(range(11))
    again = data.random_split(range(11), lengths, minidl.Generator().manual_seed(1))
    assert [part.indices for part in again] == [part.indices for part in parts]


@pytest.mark.parametrize("lengths", [[7, 5], [0.5, 0.4], [12, -1], [1.5, -0.5], [5.5, 5.5], []])
def test_random_split_refuses_lengths_that_do_not_add_up(lengths):
    with pytest.raises(ValueError, match="lengths"):
        data.random_split(range(11), lengths)


def test_concatenated_data_sets_index_from_either_end():
    joined = data.Subset("abcd", [3, 0]) + data.ConcatDataset(["", "xyz"])
    assert list(joined) == list("daxyz")
    assert joined[-4] == "a"


def test_tensor_dataset_refuses_unequal_lengths():
    with pytest.raises(ValueError, match=r"\(3,\), \(4,\)"):
        data.TensorDataset(minidl.zeros(3), minidl.zeros(4))


def test_shuffles_differ_by_pass_and_repeat_by_seed():
    sampler = data.RandomSampler(range(50))
    minidl.manual_seed(3)
    first, second = list(sampler), list(sampler)
    minidl.manual_seed(3)
    assert list(sampler) == first != second
    assert sorted(first) == list(range(50))


def test_more_samples_than_data_start_another_shuffle():
    assert sorted(Counter(data.RandomSampler(range(4), num_samples=10)).values()) == [2, 2, 3, 3]


def test_weighted_draws_follow_the_weights():
    counts = Counter(data.WeightedRandomSampler(minidl.tensor([1.0, 0.0, 3.0]), 4000, generator=minidl.Generator()))
    assert set(counts) == {0, 2}
    assert abs(counts[0] - 1000) < 5 * (4000 * 0.25 * 0.75) ** 0.5
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.SequentialSampler(range(9)),
        lambda: data.RandomSampler(range(9)),
        lambda: data.RandomSampler(range(9), replacement=True),
        lambda: data.SubsetRandomSampler(range(20, 29)),
        lambda: data.WeightedRandomSampler(range(9), 9),
        lambda: data.BatchSampler(data.RandomSampler(range(9)), 2, drop_last=False),
    ],
)
def test_a_sampler_goes_on_from_any_saved_place(make):
    for taken in range(1, len(make()) + 1):
        sampler, resumed = make(), make()
        remaining = iter(sampler)
        for _ in range(taken):
            next(remaining)
        resumed.load_state_dict(sampler.state_dict())
        assert list(resumed) == list(remaining)
        assert len(list(resumed)) == len(resumed)


@pytest.mark.parametrize("path", ["dataset.Subset", "sampler.SubsetRandomSampler", "dataloader.default_collate"])
def test_names_are_also_in_pytorchs_submodules(path):
    assert attrgetter(path)(data) is getattr(data, attrgetter(path)(torch.utils.data).__name__)
