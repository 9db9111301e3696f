"""`apex.transformer`: tensor and pipeline parallelism, on torch's collectives.

Where apex asserts, these modules raise an `AssertionError` too, as callers catch it.
"""
