# By back end, and part of a worker's fingerprint. Raise one with any change that can move a result by one bit.
ARITHMETIC_VERSIONS = {"cpu": 2, "cuda": 3}
