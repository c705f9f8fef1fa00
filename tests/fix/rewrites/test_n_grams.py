import numpy as np

from tests.fix.properties import Node, assert_holds, assert_passes_suite, pick, sizes


def draw(rng):
    pools = [rng.permutation(list(np.ndindex(*[3] * n)))[:3] for n in (1, 2, 3)]
    shortest, longest = sorted(sizes(rng, 2, 1, 3))
    attributes = {
        "min_gram_length": shortest,
        "max_gram_length": longest,
        "max_skip_count": pick(rng, 0, 2),
    }
    attributes.update(pool_int64s=np.concatenate(pools, None).tolist(), ngram_counts=[0, 3, 9])
    attributes.update(
        mode=pick(rng, "TF", "IDF", "TFIDF"), ngram_indexes=rng.permutation(11)[:9].tolist()
    )
    if pick(rng, 0, 1):
        attributes.update(ngram_indexes=range(9), weights=rng.random(9).tolist())
    x = rng.integers(4, size=pick(rng, (12,), (3, 12), (3, 2))).astype(pick(rng, "i4", "i8"))
    return Node("TfIdfVectorizer", [x], attributes)


def test_n_grams_with_skips_are_counted_and_weighed_alike():
    assert_holds("n_grams", draw, 8)


def test_the_node_suite_passes():
    assert_passes_suite("n_grams", "tfidfvectorizer")
