import copy
import math
import threading

import numpy as np
import pytest
from scipy import stats

import minidl

COUNT = 20_000
SIGNIFICANCE = 1e-4  # the streams are seeded, so a test that passes once always passes


@pytest.fixture(autouse=True)
def seeded():
    minidl.manual_seed(7)


def assert_follows(samples, distribution):
    assert stats.kstest(samples.double().flatten().tolist(), distribution.cdf).pvalue > SIGNIFICANCE


def assert_frequencies(samples, weights):
    counts = np.bincount(samples.long().flatten().tolist(), minlength=len(weights))
    weights = np.array(weights) / sum(weights)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], weights[weights > 0] * counts.sum()).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("sample", "distribution"),
    [
        (lambda x: minidl.rand(COUNT), stats.uniform()),
        (lambda x: minidl.rand_like(x, dtype=minidl.float64), stats.uniform()),
        (lambda x: minidl.randn((2, COUNT)), stats.norm()),
        (lambda x: minidl.randn_like(x.double()), stats.norm()),
        (lambda x: minidl.normal(2, 3, size=(COUNT,)), stats.norm(2, 3)),
        (lambda x: minidl.normal(x + 1, x + 2), stats.norm(1, 2)),
        (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
        (lambda x: x.normal_(1, 0.1), stats.norm(1, 0.1)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: minidl.randint(-(2**62), 2**62, (COUNT,)), stats.uniform(-(2.0**62), 2.0**63)),
        (lambda x: minidl.distributions.Beta(0.4, 0.4).sample((COUNT,)), stats.beta(0.4, 0.4)),
        (lambda x: minidl.distributions.Beta(x + 2, 5).sample(), stats.beta(2, 5)),
        (lambda x: minidl.distributions.Normal(x, 2).sample(), stats.norm(0, 2)),
        (lambda x: minidl.distributions.Uniform(1, 3).sample((COUNT,)), stats.uniform(1, 2)),
    ],
)
def test_continuous_samples_follow_their_distribution(backend, sample, distribution):
    assert_follows(sample(minidl.zeros(COUNT)), distribution)


@pytest.mark.parametrize(
    ("sample", "weights"),
    [
        (lambda x: minidl.randint(3, (COUNT,)), [1, 1, 1]),
        (lambda x: minidl.randint(2, 4, size=(COUNT,), dtype=minidl.uint8), [0, 0, 1, 1]),
        (lambda x: minidl.randint_like(x, 1, 3), [0, 1, 1]),
        (lambda x: x.random_(4), [1, 1, 1, 1]),
        (lambda x: x.byte().random_(), [1] * 256),
        (lambda x: minidl.bernoulli(x + 0.25), [3, 1]),
        (lambda x: x.bool().bernoulli_(0.9), [1, 9]),
        (lambda x: minidl.multinomial(minidl.tensor([0.0, 1, 0, 3, 0]), COUNT, True), [0, 1, 0, 3, 0]),
        (lambda x: minidl.tensor([2.0, 0, 1]).expand(COUNT, 3).multinomial(2)[:, 0], [2, 0, 1]),
    ],
)
def test_discrete_samples_have_their_frequencies(backend, sample, weights):
    assert_frequencies(sample(minidl.zeros(COUNT)), weights)


@pytest.mark.parametrize("dtype", [minidl.bfloat16, minidl.float16])
def test_16_bit_samples_stay_below_the_open_end(backend, dtype):
    for samples in (minidl.rand(COUNT, dtype=dtype), minidl.empty(COUNT, dtype=dtype).uniform_()):
        assert (samples.dtype, samples.min().item() >= 0, samples.max().item() < 1) == (dtype, True, True)
        assert abs(samples.float().mean().item() - 0.5) < minidl.finfo(dtype).eps + 4 / math.sqrt(12 * COUNT)


def test_randperm_has_each_number_once(backend):
    order = minidl.randperm(1000).tolist()
    assert sorted(order) == list(range(1000)) != order


def test_a_seed_repeats_the_stream_and_draws_differ(backend):
    first = [minidl.rand(3).tolist() for _ in range(2)]
    minidl.manual_seed(7)
    assert [minidl.rand(3).tolist() for _ in range(2)] == first != first[::-1]
    assert minidl.seed() == minidl.initial_seed() == minidl.default_generator.initial_seed() != 7


def test_every_backend_draws_the_same_numbers(backend):
    assert minidl.rand(5).tolist() == minidl.rand(5, device="cpu", generator=minidl.Generator().manual_seed(7)).tolist()


def test_a_saved_state_resumes_the_stream(backend):
    minidl.randn(4)
    state = minidl.get_rng_state()
    expected = minidl.randn(4).tolist()
    assert minidl.randn(4, generator=minidl.Generator().set_state(state)).tolist() == expected
    minidl.manual_seed(1)
    minidl.set_rng_state(state)
    with minidl.random.fork_rng():
        assert minidl.randn(4).tolist() == expected
    assert minidl.randn(4).tolist() == expected


def test_a_generator_leaves_the_default_stream_alone_and_can_be_copied(backend):
    generator = minidl.Generator().manual_seed(7)
    assert minidl.rand(2, generator=generator).tolist() == minidl.rand(2).tolist()
    assert minidl.rand(2, generator=copy.deepcopy(generator)).tolist() == minidl.rand(2, generator=generator).tolist()


@pytest.mark.parametrize("text", [b"", b"\xff", b"[1]", b"[1, 2]", b"[-1, {}]", b'[1, {"numpy": 1.5}]', b"[" * 9999])
def test_foreign_bytes_are_no_state(text):
    with pytest.raises(RuntimeError, match="did not come from"):
        minidl.set_rng_state(minidl.tensor(list(text), dtype=minidl.uint8))


def test_a_compiled_function_continues_the_stream_and_sees_a_new_seed(backend):
    generator = minidl.Generator()  # its first draw is inside the trace

    def noisy(x):
        return x + minidl.rand(4, generator=generator) + minidl.randint(9, (4,), generator=generator)

    x, runs = minidl.zeros(4), []
    for function in (compiled := minidl.compile(noisy), noisy, compiled):
        generator.manual_seed(3)
        runs.append([function(x).tolist() for _ in range(4)])
    assert runs[0] == runs[1] == runs[2]
    assert len(set(map(tuple, runs[0]))) == 4


def test_threads_never_draw_the_same_numbers():
    drawn = []

    def work():
        drawn.extend(minidl.randint(2**62, (1,)).item() for _ in range(300))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(drawn)) == 900


@pytest.mark.parametrize(
    "sample",
    [
        lambda: minidl.rand(2, dtype=minidl.int64),
        lambda: minidl.randint(3, 3, (1,)),
        lambda: minidl.randint(300, (1,), dtype=minidl.uint8),
        lambda: minidl.randperm(-1),
        lambda: minidl.bernoulli(minidl.tensor([1.5])),
        lambda: minidl.normal(0, -1, (1,)),
        lambda: minidl.zeros(1).uniform_(1, 0),
        lambda: minidl.zeros(3).multinomial(1),
        lambda: minidl.ones(3).multinomial(4),
    ],
)
def test_impossible_parameters_are_refused(backend, sample):
    with pytest.raises(RuntimeError):
        sample()
