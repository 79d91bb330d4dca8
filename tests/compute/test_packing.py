from slutune.compute.packing import bucket_by_length


def test_bucket_by_length_needs_no_padding_when_min_tokens_is_zero():
    sequences = [[0] * length for length in (2, 9, 2, 3, 2, 9)]
    buckets = bucket_by_length(sequences, max_tokens=6, min_tokens=0)
    assert list(buckets) == [[0, 2, 4], [3], [1], [5]]


def test_bucket_by_length_sorts_sequences_and_counts_padding_toward_max_tokens():
    sequences = [[0] * length for length in (2, 9, 2, 3, 4, 20)]
    assert list(bucket_by_length(sequences, max_tokens=10)) == [[0, 2, 3], [4], [1], [5]]
    assert not list(bucket_by_length([], max_tokens=10))


def test_bucket_by_length_mixes_lengths_only_below_min_tokens():
    sequences = [[0] * length for length in (3, 2, 3, 3, 9, 4, 3, 3)]
    buckets = bucket_by_length(sequences, max_tokens=15, min_tokens=6)
    assert list(buckets) == [[1, 0, 2, 3, 6], [7, 5], [4]]
