"""The offloaded optimizer, where the host really is another device."""

from tests.optimizers.test_offload import (  # noqa: F401
    test_a_write_to_a_weight_or_a_gradient_reaches_the_host,
    test_clipping_skipping_and_accumulation_change_no_bit,
    test_only_the_weights_stay_on_the_device_and_reset_restores_them,
    test_the_weight_average_reads_the_masters_on_the_host,
)
